"""Convolution by the FFT."""
