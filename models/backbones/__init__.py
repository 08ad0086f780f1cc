"""Graph convolutional networks. Importing a module registers its backbones."""

from models.backbones import agcn, ctrgcn, sagcn, stgcn, stgcnpp, tcn  # noqa: F401
