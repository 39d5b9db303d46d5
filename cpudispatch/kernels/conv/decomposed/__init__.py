"""Families that run a layer as several simpler convolutions."""
