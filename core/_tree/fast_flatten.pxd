# Types for Cython, which compiles fast_flatten.py as it stands.

cimport cython

@cython.locals(keys=list)
cdef _visit(node, int room, is_leaf, list leaves, list steps, dict known, set leaf_types)

@cython.locals(table=dict, built=list)
cdef _build(head, steps, leaves)

cdef bint _gather(head, steps, node, list found) except -1
