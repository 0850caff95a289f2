"""The CP-SAT model.

Table group g has n[g] tables, and y[o] of them take option o. An option is placed or unplaced. The
pieces of a placed option go to slots, x[o, piece, slot] to each. An unplaced option counts only
against the totals of the cluster. Whichever options are placed, every real plan is
a solution, so the bound is valid. If all are placed, every solution is a real plan.

    minimise   sum of M[d] over the loads d that are terms of the goal             objective.py
    sum of y[o] over the options of g = n[g]                                       take_one_option
    sum of x[o, piece, slot] over slots = count[piece] * y[o]                      place_pieces
    sum of y[o] over the options of g that have charge c <= n[g] * z[c]            pay_charges
    base[d] = what the chosen options and the charges z put on every rank          sum_bases
    base[d] + placed load on rank r <= M[d], and <= room[d, r]                     fit_ranks
    load of all options <= ranks * M[d], and <= total room[d]                      fit_cluster
    base[d] + s * ceil(pieces counted in whole multiples of s / ranks) <= M[d]     cuts.py

All loads are rounded down to integers, so rounding never hides a real plan either.
"""
