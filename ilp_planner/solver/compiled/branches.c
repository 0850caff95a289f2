/* Depth-first branch and bound over every plan that costs at most the cutoff, `most`.

Each node prunes the options that no longer fit on any rank. It then checks several surrogate
constraints (the "measures"): the least that the unplaced tables need must be within the capacity
that is left. That prunes more options, or the node itself.

The first `terms` loads are the objective's terms, and the others have capacities. Loads are multiples of
a power of two, so that taking a piece away restores the heights exactly.
*/

#include "common.h"

static const double ROUNDING = 1e-9, HUGE_COST = 1e300;

/* Where a call is: the tables placed, the entries of `path` in use, and whether it is on its way
   back to the node at which the last call stopped. */
typedef struct { int64_t depth, length; bool resumes; } Place;

static bool visit(Branches *b, Place at);

/* ---- Pruning ---- */

static double top_of(const Branches *b, int64_t d) {
    double top = 0;
    EACH(rank, b->ranks) top = larger(top, b->height[rank * b->loads + d]);
    return top;
}

/* Fills in the room under each term's top and each capacity. Returns how much the terms may yet
   rise in all, which is negative if the node is above the cutoff or infeasible. */
static double find_room(Branches *b, double *least_room) {
    int64_t loads = b->loads;
    double slack = b->most;
    EACH(d, loads) {
        double top = d < b->terms ? top_of(b, d) : -b->floor[d];
        if (d < b->terms) slack -= top + b->floor[d];
        least_room[d] = HUGE_COST;
        EACH(host, b->ranks / b->host) {
            double least = HUGE_COST;
            EACH(i, b->host) {
                int64_t cell = (host * b->host + i) * loads + d;
                least = smaller(least, b->room[cell] = top - b->height[cell]);
            }
            least_room[d] = smaller(least_room[d], b->host_room[host * loads + d] = least);
        }
        if (least_room[d] < 0) return -1;
    }
    b->touched += 2 * b->ranks * loads;
    return slack;
}

/* Whether the choice's base fits, and one of its pieces fits somewhere. */
static bool fits(Branches *b, int64_t c, double slack, const double *least_room) {
    int64_t loads = b->loads, terms = b->terms, span = b->span[c];
    const double *base = b->base + c * loads, *load = b->load + c * loads;
    b->touched += loads;
    EACH(d, terms) slack -= base[d];
    for (int64_t d = terms; d < loads; d++) if (base[d] > least_room[d]) return false;
    if (slack < 0 || !b->piece_count[c]) return slack >= 0;
    const double *room = span > 1 ? b->host_room : b->room;
    for (int64_t first = 0; first < b->ranks; first += span, room += loads) {
        double rise = 0;
        bool is_held = true;
        for (int64_t d = terms; d < loads; d++) is_held &= base[d] + load[d] <= room[d];
        EACH(d, terms) rise += larger(load[d] - room[d], 0);
        b->touched += 2 * loads;
        if (is_held && rise <= slack) return true;
    }
    return false;
}

/* Sets `spare` to the right-hand side of each surrogate constraint: the weighted room left. */
static void measure_room(Branches *b, double slack) {
    int64_t loads = b->loads, measures = b->measures;
    double *restrict spare = b->spare;
    EACH(k, measures) spare[k] = b->ranks * slack * b->weights[loads * measures + k] + ROUNDING;
    EACH(d, loads) {
        double room = 0;
        EACH(rank, b->ranks) room += b->room[rank * loads + d];
        EACH(k, measures) spare[k] += room * b->weights[d * measures + k];
    }
    b->touched += loads * (measures + b->ranks);
}

/* Prunes the choices that do not fit, and takes what the others need at least from `spare`. */
static bool take_needs(Branches *b, int64_t depth, double slack, const double *least_room) {
    int64_t measures = b->measures;
    EACH(table, b->tables) if (!b->is_placed[table]) {
        double *restrict least = b->least_needs + table * measures, *restrict spare = b->spare;
        int64_t first = b->first_choice[table];
        bool is_short = false;
        EACH(k, measures) least[k] = HUGE_COST;
        for (int64_t c = first; c < b->first_choice[table + 1]; c++) if (b->dropped_at[c] >= depth) {
            bool is_open = c - first >= b->least_choice[b->group[table]] && fits(b, c, slack, least_room);
            b->dropped_at[c] = is_open ? b->tables : depth;
            if (is_open) EACH(k, measures) least[k] = smaller(least[k], b->needs[c * measures + k]);
            b->touched += is_open ? measures / 2 : 1;
        }
        EACH(k, measures) spare[k] -= least[k], is_short |= spare[k] < 0;
        b->touched += measures;
        if (is_short) return false;
    }
    return true;
}

/* Prunes the choices that need more than is spare. Returns the table to branch on, whose smallest
   choice is the largest, or -1 if some table has no choice left. */
static int64_t pick_table(Branches *b, int64_t depth) {
    int64_t measures = b->measures, picked = -1;
    double largest = -1;
    EACH(table, b->tables) if (!b->is_placed[table]) {
        const double *least = b->least_needs + table * measures;
        double size = HUGE_COST;
        for (int64_t c = b->first_choice[table]; c < b->first_choice[table + 1]; c++) if (b->dropped_at[c] > depth) {
            int64_t is_short = 0;
            EACH(k, measures) is_short |= b->needs[c * measures + k] - least[k] > b->spare[k];
            if (is_short) b->dropped_at[c] = depth;
            else size = smaller(size, b->size[c]);
            b->touched += measures;
        }
        if (size == HUGE_COST) return -1;
        if (size > largest) largest = size, picked = table;
    }
    return picked;
}

/* ---- Branching ---- */

static bool are_equal(const Branches *b, int64_t one, int64_t other, int64_t span) {
    int64_t cells = span * b->loads;
    EACH(i, cells) if (b->height[one * cells + i] != b->height[other * cells + i]) return false;
    return true;
}

/* Breaks symmetry: whether an earlier slot, from `first` on, leads to the same plans but for the
   names of ranks. */
static bool has_twin(Branches *b, int64_t first, int64_t slot, int64_t span) {
    int64_t host = b->host;
    b->touched += slot - first;
    for (int64_t other = first; other < slot; other++) {
        if (!are_equal(b, other, slot, span)) continue;
        if (span > 1 || host == 1 || other / host == slot / host) return true;
        if (other % host == slot % host && are_equal(b, other / host, slot / host, host)) return true;
    }
    return false;
}

static void shift(Branches *b, int64_t c, int64_t slot, double sign) {
    double *height = b->height + slot * b->span[c] * b->loads;
    EACH(rank, b->span[c]) EACH(d, b->loads) height[rank * b->loads + d] += sign * b->load[c * b->loads + d];
    b->touched += b->span[c] * b->loads;
}

static bool can_hold(Branches *b, int64_t c, int64_t slot, const double *tops) {
    int64_t loads = b->loads, span = b->span[c];
    double cost = 0;
    b->touched += (span + 2) * loads;
    EACH(d, loads) {
        double most = -HUGE_COST;
        EACH(rank, span) most = larger(most, b->height[(slot * span + rank) * loads + d]);
        most += b->load[c * loads + d];
        if (d < b->terms) cost += larger(most, tops[d]) + b->floor[d];
        else if (most + b->floor[d] > 0) return false;
    }
    return cost <= b->most;
}

/* Returns the place one entry further, at `value`. It still resumes only if that is on the path. */
static Place step(Branches *b, Place at, int64_t value) {
    at.resumes = at.resumes && b->path[at.length] == value;
    b->path[at.length++] = value;
    return at;
}

/* Whether the work is used up. If so, `path` now leads here. A call that resumes follows `path`,
   skips the branches before it, and does not stop again until it is at least one step further. */
static bool must_stop(Branches *b, Place *at) {
    if (!at->resumes && b->touched >= b->until) {
        b->path_length = at->length;
        return true;
    }
    at->resumes = at->resumes && at->length < b->path_length;
    return false;
}

/* Tries each slot from `first` on for the next piece. The pieces are equal, so their slots ascend.
   Like the other steps of the search, it returns false if the work ran out. */
static bool place_pieces(Branches *b, Place at, int64_t c, int64_t pieces, int64_t first) {
    if (!pieces) return visit(b, at);
    if (must_stop(b, &at)) return false;
    double tops[MOST_LOADS];
    EACH(d, b->terms) tops[d] = top_of(b, d);
    b->touched += b->terms * b->ranks;
    for (int64_t slot = at.resumes ? b->path[at.length] : first; slot < b->ranks / b->span[c]; slot++) {
        if (!can_hold(b, c, slot, tops) || has_twin(b, first, slot, b->span[c])) continue;
        shift(b, c, slot, 1);
        bool is_done = place_pieces(b, step(b, at, slot), c, pieces - 1, slot);
        shift(b, c, slot, -1);
        if (!is_done) return false;
        at.resumes = false;
    }
    return true;
}

static void count_base(Branches *b, int64_t c, int sign) {
    EACH(d, b->loads) b->floor[d] += sign * b->base[c * b->loads + d];
    for (int64_t i = b->first_charge[c]; i < b->first_charge[c + 1]; i++) {
        int64_t charge = b->charges[i];
        b->payers[charge] += sign;
        if (b->payers[charge] == (sign > 0)) EACH(d, b->loads) b->floor[d] += sign * b->amounts[charge * b->loads + d];
    }
}

/* Tries each choice of the table. Equal tables can trade places, so their choices ascend. */
static bool place_table(Branches *b, Place at, int64_t table) {
    int64_t first = b->first_choice[table], *least = b->least_choice + b->group[table], before = *least;
    bool is_done = true;
    b->is_placed[table] = true;
    for (int64_t c = at.resumes ? b->path[at.length] : first; is_done && c < b->first_choice[table + 1]; c++) {
        if (b->dropped_at[c] <= at.depth) continue;
        Place next = step(b, at, c);
        next.depth++, *least = c - first, at.resumes = false;
        count_base(b, c, 1);
        is_done = place_pieces(b, next, c, b->piece_count[c], 0);
        count_base(b, c, -1);
    }
    b->is_placed[table] = false, *least = before;
    return is_done;
}

static bool visit(Branches *b, Place at) {
    if (must_stop(b, &at)) return false;
    double least_room[MOST_LOADS], slack = find_room(b, least_room);
    b->touched += 100;
    if (slack < 0) return true;
    if (at.depth == b->tables) {
        b->found_cost = b->most - slack, b->most = b->found_cost * b->share_wanted;
        EACH(i, at.length) b->found[i] = b->path[i];
        return true;
    }
    measure_room(b, slack);
    int64_t table = take_needs(b, at.depth, slack, least_room) ? pick_table(b, at.depth) : -1;
    if (table < 0) return true;
    if (at.resumes) table = b->path[at.length]; /* A lower `most` may have changed the pick. */
    return place_table(b, step(b, at, table), table);
}

bool branch(Branches *b) { return visit(b, (Place){0, 0, true}); }
