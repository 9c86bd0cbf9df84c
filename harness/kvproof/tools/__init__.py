"""The commands built on the matrix: selftest, explore, bisect, doctor, replay and explain."""
