"""Gaudi images have torchvision, and optimum-habana imports it for models that no test uses."""
