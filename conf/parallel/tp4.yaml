tensor: 4
