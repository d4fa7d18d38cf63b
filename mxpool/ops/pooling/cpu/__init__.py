"""Pooling on the CPU, as Numba kernels.

Every pass is a gather: each *target* position combines some *source* positions, its *taps*. Memory
is seen as ``(plane, row, column, channel)``, where a plane is one `outer` index and the rows are
all spatial axes but the last. A kernel works on a *register block*, a few independent vectors that
lie in neighbouring channels, in different planes, or in different *bands* (stretches) of one plane.

Once for each shape, in Python:

    schedule         makes the launch of a pass, from:
    tap_tables       the taps of each row and column
    strategy         the choice of kernel
    tasks            the register blocks, and the tasks that threads share
    tiling           instead, the tiles of windows that overlap a lot
    arguments        what the kernel is told

Compiled:

    reducers         each pool type's formulas (with `powers`); a new pool type goes here
    kernels          the loop nests, which call:
    frame            the kernel key, and a call in registers
    cursors          the task, register block and window that the loops are at
    access           loads and stores at one position
    accumulate       a reducer's state: adding taps to it, holding it in memory, writing it
    permutes         picking taps out of a row, where lanes are neighbouring targets
    unrolled         small windows without loops
    split_reduction  one huge window on several threads
    tiles            a tile in a thread's own memory, and the way to and from the arrays
    sliding          a tile's windows, one axis after another, at a cost that ignores their size
    scatter          the same for a maximum's gradient
    unpool           max unpooling, which stands alone
"""
