/* The moves of simulated annealing: swaps, and ruin and recreate. anneal/annealer.py calls them.

A load is either part of a term of the objective, or has a capacity. The energy is

    sum over terms of min over H of (H + sum over its loads and ranks of (load - H)+^2 / (2 softness))
        + sum over capacities and ranks of weight * (load - capacity)+

The first part is a smoothed maximum, which also falls when a rank just below the highest is
relieved. The second is an adaptive penalty, so the search may pass through infeasible plans.
*/

#include "common.h"

/* A ruin-and-recreate move is small, since a large one is almost always rejected. */
enum {
    MOST_CHANGED = 3,    /* The tables that get another option. */
    MOST_CLEARED = 4,    /* The ranks that pieces are removed from. */
    PIECES_CLEARED = 20, /* The pieces that are removed from those ranks. */
    SLOTS_TRIED = 32,    /* The slots rated for a piece, so that more ranks make that no slower. */
};
/* Rating the whole plan reads every rank, so a batch of swaps for each rank shares one rating. As
   many ruin-and-recreate moves follow, which each need a rating of their own. */
enum { BATCH = 4 };

/* A swap starts on an overloaded rank, since among many ranks a uniform draw seldom hits one. */
static const double OVERLOADED_CHANCE = 0.4;
/* A move changes an option, which no swap can do. */
static const double OPTION_CHANCE = 0.6;
/* It changes one more, since on full ranks one table can grow only if another shrinks. */
static const double NEXT_OPTION_CHANCE = 0.45;
/* A piece that spans a host is removed with one of its ranks. It has few other places to go. */
static const double BLOCK_CHANCE = 0.3;
/* Greedy insertion skips a slot (a "blink"), so that it does not always recreate the same plan. */
static const double BLINK_CHANCE = 0.1;
/* A violated capacity starts out dearer than the objective, whose weight is 1. */
static const double FIRST_WEIGHT = 3;
/* A weight falls this much faster than it rises, so that the search stays near the boundary of the
   feasible region, where the best plans are. */
static const double WEIGHT_FALL = 1.5;

/* Where each load's penalty starts, and its shape: a parabola up to `knee`, and then a line. */
typedef struct {
    double lid[MOST_LOADS], knee[MOST_LOADS], curve[MOST_LOADS], overflow[MOST_LOADS];
    double energy;
} Ceilings;

/* This is Marsaglia's xorshift. It returns a number in [0, 1). */
static double uniform(State *s) {
    s->random ^= s->random << 13;
    s->random ^= s->random >> 7;
    s->random ^= s->random << 17;
    return (int64_t)(s->random >> 11) * 0x1p-53;
}

static int64_t below(State *s, int64_t count) { return (int64_t)(uniform(s) * count); }

static bool coin_flip(State *s) { return uniform(s) < 0.5; }

/* Draws the rise in energy that the Metropolis rule accepts: -temperature * ln(uniform).
   A double's bits are nearly its logarithm, and unlike libm they are the same everywhere. */
static double allowance(State *s) {
    union { double value; int64_t bits; } drawn = {1 - uniform(s)};
    return s->temperature * 0.693 * (1023 - drawn.bits * 0x1p-52);
}

/* ---- Changing the plan ---- */

static void shift(State *s, const Piece *piece, double sign) {
    int64_t run = piece->run, left = s->counts[run] - piece->skip, loads = s->loads;
    double *restrict height = s->height + piece->slot * piece->span * loads;
    EACH(rank, piece->span) {
        if (!left--) left = s->counts[++run] - 1;
        EACH(d, loads) height[rank * loads + d] += sign * s->rows[run * loads + d];
    }
    s->touched += piece->span * loads;
}

/* Adds or takes away all that an option brings, but for its pieces. */
static void count_option(State *s, int64_t o, int sign) {
    int64_t loads = s->loads;
    EACH(d, loads) {
        s->floor[d] += sign * s->base[o * loads + d];
        s->mean_height[d] += sign * s->mean[o * loads + d];
    }
    for (int64_t at = s->first_charge[o]; at < s->first_charge[o + 1]; at++) {
        int64_t c = s->charges[at];
        s->payers[c] += sign;
        if (s->payers[c] == (sign > 0)) EACH(d, loads) s->floor[d] += sign * s->amounts[c * loads + d];
    }
    s->touched += 2 * loads;
}

/* Describes the pieces of the table's option. Its other cells get a span of 0. */
static void cut_pieces(State *s, int64_t table) {
    int64_t o = s->option[table], run = s->first_run[o], skip = 0;
    Piece *pieces = s->pieces + s->first_cell[table];
    EACH(i, s->first_cell[table + 1] - s->first_cell[table]) {
        pieces[i].span = i < s->piece_count[o] ? s->span[o] : 0;
        if (!pieces[i].span) continue;
        while (skip >= s->counts[run]) skip -= s->counts[run++];
        pieces[i].run = run, pieces[i].skip = skip;
        skip += s->span[o];
    }
}

/* ---- Rating it ---- */

static double penalty(const State *s, const Ceilings *c, int64_t d, double height) {
    double over = larger(height - c->lid[d], 0), low = smaller(over, c->knee[d]);
    return s->weight[d] * (over - low + low * low * c->curve[d]);
}

/* Returns the rise in energy if the ranks of a slot swap the loads `out` for `in`. The ceilings stay. */
static double rise(State *s, const Ceilings *c, Piece at, const double *in, const double *out) {
    const double *height = s->height + at.slot * at.span * s->loads;
    double sum = 0;
    EACH(d, s->loads) {
        double change = in[d] - out[d];
        if (change != 0) EACH(rank, at.span) {
            double now = height[rank * s->loads + d];
            sum += penalty(s, c, d, now + change) - penalty(s, c, d, now);
        }
    }
    s->touched += 2 * at.span * s->loads;
    return sum;
}

/* Finds the term's best H, adds its part of the energy, and returns its true maximum. */
static double settle_term(State *s, Ceilings *c, int64_t term) {
    double top = 0, soft = s->softness, *near = s->near_top, sum = 0, level;
    int64_t count = 0, loads = s->loads;
    EACH(d, loads) if (s->term[d] == term) {
        double most = 0;
        EACH(rank, s->ranks) most = larger(most, s->height[rank * loads + d]);
        top = larger(top, most + s->floor[d]);
    }
    EACH(d, loads) if (s->term[d] == term) EACH(rank, s->ranks) {
        near[count] = s->height[rank * loads + d] + s->floor[d] - top;
        count += near[count] > -soft;
    }
    for (int64_t before = -1; count && count != before;) { /* The ranks above H exceed it by `soft` in all. */
        before = count, count = 0, sum = 0;
        EACH(i, before) sum += near[i];
        level = (sum - soft) / before;
        EACH(i, before) near[count] = near[i], count += near[i] > level;
        s->touched += before;
    }
    c->energy += top + level;
    EACH(i, count) c->energy += (near[i] - level) * (near[i] - level) / (2 * soft);
    EACH(d, loads) if (s->term[d] == term) c->lid[d] = top + level - s->floor[d];
    return top;
}

/* Rates the plan afresh, and makes it the incumbent if it is feasible and cheaper. */
static void settle(State *s, Ceilings *c) {
    double cost = 0;
    bool fits = true;
    c->energy = 0;
    EACH(term, s->terms) cost += settle_term(s, c, term);
    EACH(d, s->loads) if (s->term[d] < 0) {
        double sum = 0;
        c->lid[d] = -s->floor[d];
        EACH(rank, s->ranks) sum += larger(s->height[rank * s->loads + d] + s->floor[d], 0);
        c->overflow[d] = sum, c->energy += s->weight[d] * sum, fits &= sum == 0;
    }
    s->touched += 2 * s->ranks * s->loads;
    if (fits && cost < s->best_cost * (1 - 1e-9)) {
        s->best_cost = cost;
        EACH(table, s->tables) s->best_option[table] = s->option[table];
        EACH(cell, s->cells) s->best_pieces[cell] = s->pieces[cell];
        s->touched += s->cells;
    }
}

/* Returns about the least energy that these options can have, wherever their pieces go. */
static double least_energy(State *s, const int64_t *options, int64_t count) {
    double tops[MOST_LOADS], sum = -s->terms * s->softness / 2;
    EACH(term, s->terms) tops[term] = 0;
    EACH(d, s->loads) {
        double height = s->mean_height[d];
        if (s->term[d] < 0) {
            sum += s->weight[d] * s->ranks * larger(height + s->floor[d], 0);
            continue;
        }
        EACH(i, count) height = larger(height, s->largest[options[i] * s->loads + d]);
        tops[s->term[d]] = larger(tops[s->term[d]], height + s->floor[d]);
    }
    EACH(term, s->terms) sum += tops[term];
    return sum;
}

/* ---- Relocate and swap: one piece goes elsewhere, or trades places with another ---- */

static const double NOTHING[MOST_LOADS];

static void send(State *s, Piece *piece, int64_t slot) {
    shift(s, piece, -1);
    piece->slot = slot;
    shift(s, piece, 1);
}

/* Lists the pieces on ranks that overflow in the first load that does, and returns their number. */
static int64_t list_burdened(State *s, const Ceilings *c) {
    int64_t count = 0, d = 0;
    while (d < s->loads && c->overflow[d] == 0) d++;
    if (d == s->loads) return 0;
    EACH(at, s->movable) {
        const Piece *piece = s->pieces + s->by_size[at];
        const double *height = s->height + piece->slot * piece->span * s->loads + d;
        bool is_over = false;
        EACH(rank, piece->span) is_over |= height[rank * s->loads] + s->floor[d] > 0;
        if (is_over) s->burdened[count++] = at;
    }
    s->touched += 2 * s->movable;
    return count;
}

/* On full ranks, only pieces of about one size can trade places, so most partners are near in the
list. A piece has none if the draw falls outside it. */
static Piece *draw_partner(State *s, int64_t at) {
    double drawn = uniform(s);
    int64_t away = 1 + drawn * drawn * drawn * drawn * s->movable;
    at += below(s, 2) ? away : -away;
    return at >= 0 && at < s->movable ? s->pieces + s->by_size[at] : 0;
}

static void swap(State *s, const Ceilings *c, int64_t burdened) {
    bool is_aimed = burdened && uniform(s) < OVERLOADED_CHANCE;
    int64_t at = is_aimed ? s->burdened[below(s, burdened)] : below(s, s->movable);
    Piece *one = s->pieces + s->by_size[at], *other = draw_partner(s, at);
    Piece here = *one, there = other ? *other : here;
    s->tried++;
    if (!here.span || here.span == s->ranks) return; /* Its table's option is newer than the list. */
    if (there.span != here.span || there.slot == here.slot || there.run == here.run)
        other = 0, there = here, there.slot = below(s, s->ranks / here.span);
    if (there.slot == here.slot) return;
    const double *given = s->rows + here.run * s->loads;
    const double *taken = other ? s->rows + there.run * s->loads : NOTHING;
    if (rise(s, c, here, taken, given) + rise(s, c, there, given, taken) > allowance(s)) return;
    send(s, one, there.slot);
    if (other) send(s, other, here.slot);
}

/* ---- Ruin and recreate: a few tables change option, a few ranks are cleared, and all is put back ---- */

typedef struct {
    int64_t changed, tables[MOST_CHANGED], from[MOST_CHANGED], to[MOST_CHANGED];
    int64_t lifted, cleared, ranks[MOST_CLEARED];
} Rebuild;

static void count_changes(State *s, const Rebuild *move, int sign) {
    EACH(i, move->changed) count_option(s, move->from[i], -sign), count_option(s, move->to[i], sign);
}

/* Draws and counts new options, until it has some that could keep the energy within `most`. */
static void draw_options(State *s, Rebuild *move, double most) {
    int64_t wanted = 1;
    while (wanted < MOST_CHANGED && uniform(s) < NEXT_OPTION_CHANCE) wanted++;
    EACH(attempt, 20) {
        int64_t n = 0;
        EACH(i, wanted) {
            int64_t table = below(s, s->tables);
            int64_t choice = smaller(uniform(s), uniform(s)) * s->choice_count[table];
            move->tables[n] = table, move->from[n] = s->option[table];
            move->to[n] = s->choices[s->first_choice[table] + choice];
            bool is_new = move->to[n] != move->from[n];
            EACH(j, n) is_new &= move->tables[j] != table;
            n += is_new;
        }
        move->changed = n, s->tried++;
        count_changes(s, move, 1);
        if (n && least_energy(s, move->to, n) <= most) return;
        count_changes(s, move, -1);
    }
    move->changed = 0;
}

/* Draws ranks. The first may be the highest in some load, and most of all in one that overflows. */
static void draw_ranks(State *s, const Ceilings *c, Rebuild *move) {
    move->cleared = (move->changed ? 1 : 2) + below(s, MOST_CLEARED - 1);
    EACH(i, move->cleared) move->ranks[i] = below(s, s->ranks);
    if (!coin_flip(s)) return;
    int64_t load = below(s, s->loads), *first = move->ranks;
    EACH(d, s->loads) if (c->overflow[d] > 0) load = d;
    EACH(rank, s->ranks)
        if (s->height[rank * s->loads + load] > s->height[*first * s->loads + load]) *first = rank;
    s->touched += s->ranks;
}

static void lift(State *s, Rebuild *move, int64_t cell) {
    Piece *piece = s->pieces + cell;
    s->lifted[move->lifted++] = (Lifted){cell, *piece, 0};
    if (piece->span) shift(s, piece, -1);
    piece->span = 0;
}

/* Lifts the pieces that are on the drawn ranks, from a stretch of cells that has about enough. */
static void clear_ranks(State *s, Rebuild *move) {
    int64_t cell = below(s, s->cells), most = move->lifted + PIECES_CLEARED, seen = 0;
    for (; seen < s->cells && move->lifted < most; seen++, cell = cell + 1 < s->cells ? cell + 1 : 0) {
        const Piece *piece = s->pieces + cell;
        bool is_there = false;
        EACH(i, move->cleared) is_there |= (uint64_t)(move->ranks[i] - piece->slot * piece->span) < (uint64_t)piece->span;
        if (is_there && piece->span < s->ranks && (piece->span == 1 || uniform(s) < BLOCK_CHANCE))
            lift(s, move, cell);
    }
    s->touched += 2 * seen;
}

/* Returns the slot where the piece adds least. In a tie, `lean` prefers fuller or emptier memory. */
static int64_t best_slot(State *s, const Ceilings *c, const Rebuild *move, Piece piece, double lean) {
    const double *load = s->rows + piece.run * s->loads;
    int64_t slots = s->ranks / piece.span, tried = smaller(slots, SLOTS_TRIED), best = 0;
    if (slots == 1) return 0;
    int64_t first = below(s, slots), blink = uniform(s) < BLINK_CHANCE ? 0 : -1;
    int64_t more = tried < slots ? move->cleared : 0;
    double least = 1e300;
    EACH(i, tried + more) if (i != blink) {
        piece.slot = i < tried ? first + i - (first + i < slots ? 0 : slots) : move->ranks[i - tried] / piece.span;
        const double *height = s->height + piece.slot * piece.span * s->loads;
        double added = rise(s, c, piece, load, NOTHING);
        EACH(d, s->loads) added += (s->term[d] < 0 ? lean : 1e-3) * load[d] * height[d];
        if (added < least) least = added, best = piece.slot;
    }
    return best;
}

/* Puts each lifted cell's piece in its best slot, roughly the largest first. */
static void put_back(State *s, Ceilings *c, const Rebuild *move) {
    double noise = below(s, 2) ? 0.3 : 3, lean = (below(s, 2) ? 1e-3 : 1e-2) * (below(s, 2) ? 1 : -1);
    EACH(d, s->loads) if (s->term[d] < 0) c->lid[d] = -s->floor[d];
    EACH(i, move->lifted) {
        Lifted one = s->lifted[i];
        const Piece *piece = s->pieces + one.index;
        if (piece->span) EACH(d, s->loads) one.size = larger(one.size, s->rows[piece->run * s->loads + d]);
        one.size = piece->span == s->ranks ? 1e300 : one.size * (1 + noise * uniform(s));
        int64_t at = i;
        for (; at && s->lifted[at - 1].size < one.size; at--) s->lifted[at] = s->lifted[at - 1];
        s->lifted[at] = one;
    }
    EACH(i, move->lifted) {
        Piece *piece = s->pieces + s->lifted[i].index;
        if (!piece->span) continue;
        piece->slot = best_slot(s, c, move, *piece, lean);
        shift(s, piece, 1);
        s->tried++;
    }
}

static void undo(State *s, const Rebuild *move) {
    EACH(i, move->lifted) {
        Piece *piece = s->pieces + s->lifted[i].index;
        if (piece->span) shift(s, piece, -1);
        *piece = s->lifted[i].was;
        if (piece->span) shift(s, piece, 1);
    }
    EACH(i, move->changed) s->option[move->tables[i]] = move->from[i];
    count_changes(s, move, -1);
}

static void rebuild(State *s, Ceilings *c) {
    Rebuild move = {0};
    double most = c->energy + allowance(s);
    if (uniform(s) < OPTION_CHANCE) draw_options(s, &move, most);
    EACH(i, move.changed)
        for (int64_t cell = s->first_cell[move.tables[i]]; cell < s->first_cell[move.tables[i] + 1]; cell++)
            lift(s, &move, cell);
    int64_t kept_from = move.lifted;
    if (!move.changed || coin_flip(s)) draw_ranks(s, c, &move), clear_ranks(s, &move);
    /* The cleared pieces keep their shape for `put_back`, while their loads stay off the ranks. */
    for (int64_t i = kept_from; i < move.lifted; i++) s->pieces[s->lifted[i].index] = s->lifted[i].was;
    EACH(i, move.changed) s->option[move.tables[i]] = move.to[i], cut_pieces(s, move.tables[i]);
    double lid[MOST_LOADS], overflow[MOST_LOADS], energy = c->energy;
    EACH(d, s->loads) lid[d] = c->lid[d], overflow[d] = c->overflow[d];
    put_back(s, c, &move);
    settle(s, c);
    s->tried += 2;
    if (c->energy <= most) return;
    undo(s, &move);
    EACH(d, s->loads) c->lid[d] = lid[d], c->overflow[d] = overflow[d];
    c->energy = energy;
}

/* ---- What Python calls, which library.h describes ---- */

void prepare(State *s) {
    EACH(d, s->loads) s->weight[d] = s->term[d] < 0 ? FIRST_WEIGHT : 1;
    EACH(table, s->tables) cut_pieces(s, table);
}

void anneal(State *s, int64_t tried_cost, int64_t until) {
    double weight_rise = 1 + s->weight_pace, weight_fall = 1 - s->weight_pace * WEIGHT_FALL;
    Ceilings c = {0};
    EACH(d, s->loads) if (s->term[d] >= 0) c.knee[d] = s->softness, c.curve[d] = 0.5 / s->softness;
    settle(s, &c);
    while (s->touched + tried_cost * s->tried < until) {
        int64_t burdened = list_burdened(s, &c);
        if (s->movable) EACH(i, BATCH * s->ranks) swap(s, &c, burdened);
        EACH(d, s->loads) if (s->term[d] < 0) {
            double weight = s->weight[d] * (c.overflow[d] > 0 ? weight_rise : weight_fall);
            s->weight[d] = smaller(larger(weight, 1e-3), 1e4);
        }
        settle(s, &c);
        EACH(i, BATCH) rebuild(s, &c);
    }
}
