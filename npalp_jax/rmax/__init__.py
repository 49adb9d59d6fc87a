"""KWIK-RMAX, the agent that explores with KWIK regression. Its public names are those of `kwik`."""
