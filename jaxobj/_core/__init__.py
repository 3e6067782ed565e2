"""What every layer uses: the pytree base, trees, conversion, checks and the reduction."""
