"""Measurements, in a folder for each thing that is measured."""
