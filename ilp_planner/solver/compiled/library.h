/* The interface between C and Python. The compiler and cffi (in library.py) both read this file.

cffi has no preprocessor, so keep to plain declarations here. Python owns every array, and C
allocates nothing. Brackets give an array's shape, in row-major order.
*/

enum { MOST_LOADS = 64 }; /* An array with an entry for each load can then be on the stack. */

/* Returns what `building.source_digest()` was when the library was built. */
uint64_t source_digest(void);

/* ---- Simulated annealing, in moves.c ---- */

/* A piece is the shards that move together. It starts `skip` shards into a run of equal shards,
   and has one on each of `span` ranks, from rank `slot * span` on. */
typedef struct { int64_t run, skip, span, slot; } Piece;

/* A piece that a ruin-and-recreate move has removed: its cell, its old value and its sort key. */
typedef struct { int64_t index; Piece was; double size; } Lifted;

/* The state of one run of the annealer. anneal/state.py fills it in. */
typedef struct {
    int64_t ranks, loads, terms, tables, cells;
    /* For each load, its term of the objective, or -1 if it has a capacity. */
    const int64_t *term;
    /* [run, load] and [run], as in `Instance`. */
    const double *rows;
    const int64_t *counts;
    /* For each option. `mean` and `largest` are of its pieces, on top of `base`. */
    const int64_t *first_run, *span, *piece_count, *first_charge, *charges;
    const double *base, *mean, *largest, *amounts;
    /* For each table: its options, by ascending reduced cost, and its first cell in `pieces`. */
    const int64_t *first_choice, *choice_count, *choices, *first_cell;
    /* The current plan. `height` is [rank, load], less the capacity. Every rank also bears
       `floor`. `weight` is each load's penalty weight. */
    int64_t *option, *payers;
    Piece *pieces;
    double *height, *floor, *mean_height, *weight;
    /* The incumbent, which is the cheapest feasible plan so far. */
    int64_t *best_option;
    Piece *best_pieces;
    double best_cost;
    /* Space to work in. */
    Lifted *lifted;
    double *near_top;
    /* The first `movable` of `by_size` are cells. `burdened` has places in that list. */
    int64_t *by_size, *burdened;
    int64_t movable;
    /* `softness` smooths the maximum over ranks. `weight_pace` is the share by which a violated
       capacity's weight rises after each batch of swaps. */
    double temperature, softness, weight_pace;
    uint64_t random;
    /* The work so far: the loads that were read or written, and the moves that were tried. */
    int64_t touched, tried;
} State;

/* Sets the first weights, and fills in the pieces, of which only the slots are given. */
void prepare(State *s);

/* Makes moves at one temperature, until `touched + tried_cost * tried` reaches `until`. */
void anneal(State *s, int64_t tried_cost, int64_t until);

/* ---- Branch and bound, in branches.c ---- */

/* The state of one depth-first search. bound/decision.py fills it in. */
typedef struct {
    /* `host` is the ranks of a host, or 1 if no piece takes a whole host. */
    int64_t ranks, host, loads, terms, tables, measures;
    /* For each table, its group and its first choice. Equal tables list the same choices. */
    const int64_t *group, *first_choice;
    /* For each choice. Its pieces are equal, and put `load` on each of `span` ranks. */
    const int64_t *piece_count, *span, *first_charge, *charges;
    const double *base, *load, *size, *amounts;
    /* A measure is a surrogate constraint: a weighted sum of loads. `needs` is [choice, measure],
       and `weights` is [load, measure], with one more row for the slack under the cutoff, which
       any term may take. */
    const double *needs, *weights;
    /* The partial plan. `height` is [rank, load], less the capacity. Every rank also bears `floor`. */
    double *height, *floor;
    int64_t *is_placed, *payers, *least_choice;
    /* The depth at which each choice was pruned, or `tables` if it was not. A node trusts only what
       its ancestors pruned, which is at a lesser depth, so nothing needs to be undone. */
    int64_t *dropped_at;
    /* A table, its choice, and the slot of each piece, and so on for the next table. `path` leads
       to the current node, and `found` to the incumbent. */
    int64_t *path, *found;
    /* Space to work in: [rank, load], [host, load], [table, measure] and [measure]. */
    double *room, *host_room, *least_needs, *spare;
    /* `most` is the cutoff. A new incumbent lowers it to `found_cost * share_wanted`. */
    double most, share_wanted, found_cost;
    int64_t path_length, touched, until;
} Branches;

/* Searches on from `path` until `touched` reaches `until`. Returns whether no node is left. */
bool branch(Branches *b);
