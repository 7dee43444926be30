"""How JADOC's cost grows with the size and number of the matrices: `mbgpu bench jadoc`."""
