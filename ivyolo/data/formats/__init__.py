"""Parsing label files. Finding them is the job of :mod:`ivyolo.data.layouts`."""
