"""How far a finished run is from equilibrium."""
