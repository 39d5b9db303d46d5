"""What every layer uses: argument checks, arrays, element types, settings and locks."""
