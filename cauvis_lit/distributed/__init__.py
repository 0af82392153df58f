"""Devices and ranks: launching, collectives and signals."""
