"""Several of mxpool's nodes as one routine, for a graph that is never differentiated.

MXNet then schedules one node, and what passes between the members lies in scratch memory that is
used again while it is still in the cache.

    body       the members, and their shapes
    plans      takes a few samples at a time where the whole batch would not fit the cache
    views      the reshapes and slices that may be members too
    placement  where each tensor lies
"""
