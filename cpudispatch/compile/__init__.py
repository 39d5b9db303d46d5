"""From Python to object code: the vector layer, the translator of drivers, Numba, and the object cache."""
