"""Planted faults: is each found, located and explained, and does no right port fail?"""
