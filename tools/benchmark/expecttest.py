"""Stands in for a package that PyTorch's harnesses import and conda-forge lacks.

They take only their base class from it.
"""

import unittest

ACCEPT = False


class TestCase(unittest.TestCase):
    pass
