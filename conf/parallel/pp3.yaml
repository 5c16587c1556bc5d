pipeline: 3
