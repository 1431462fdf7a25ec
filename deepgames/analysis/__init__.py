"""Questions asked afterwards: hindsight regret, equilibrium gaps, checking a player."""
