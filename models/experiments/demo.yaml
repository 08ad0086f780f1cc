# The default recipe, shortened for one-second clips and two cores.
schedule: {epochs: 24}
skeleton: {frames: 16}
patches: {frames: 12}
