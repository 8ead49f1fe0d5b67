"""Symbolic sizes and the affine maps between index spaces."""
