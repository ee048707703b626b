class FusedRMSNorm:
    @staticmethod
    def apply(states, weight, eps):
        wide = states.float()
        return (wide * (wide.square().mean(-1, keepdim=True) + eps).rsqrt() * weight).to(states.dtype)
