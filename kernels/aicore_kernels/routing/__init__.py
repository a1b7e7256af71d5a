"""Token routing on NumPy arrays: expert selection, the sort of slots by expert, and the weighted combine.

T tokens each select k of E experts. Slot t * k + j is choice j of token t.
"""
