"""Declared classes, compiled to a frozen catalog. No I/O."""
