"""Reading a `forward` that memdense has never seen into segments, by what it computes.

A trace takes the place of the user's Python, so it is accepted only if that Python provably does
nothing but call modules and operators, and only for as long as all that it read stays the same.
"""
