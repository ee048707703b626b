from enum import IntEnum

synDeviceType = IntEnum("synDeviceType", ["synDeviceGaudi", "synDeviceGaudi2", "synDeviceGaudi3"])


def _get_device_type():
    return synDeviceType.synDeviceGaudi2


def _set_scale_attributes(is_hw_aligned, scale_hash_id):
    pass
