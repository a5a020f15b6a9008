// Every size that both the kernels and their launches depend on. The host code reads this file, so each line
// has the form `constexpr int NAME = number;`.
#pragma once

constexpr int WARP = 32;
constexpr int TILE_THREADS = 256;  // of every block that meets centres or tiles
constexpr int TILE_DEPTH = 16;     // features staged at a time

// Many features: a block computes a tile of distances.
constexpr int WIDE_TILE = 0;
constexpr int WIDE_TILE_BYTES = 512;  // one feature of all its rows
constexpr int WIDE_TILE_COLUMNS = 64;
constexpr int NARROW_TILE = 1;  // so that few centres leave no arithmetic idle
constexpr int NARROW_TILE_ROWS = 256;
constexpr int NARROW_TILE_COLUMNS = 16;

// Few features: a thread keeps some rows in registers, and the centres pass through shared memory.
constexpr int POINT_ROWS = 4;  // at most
constexpr int POINT_HELD_BYTES = 128;
constexpr int POINT_STAGING_BYTES = 8192;

constexpr int SLAB = 4;           // label_sums.cu: features that a lane of sum_by_warps holds
constexpr int WARP_CELLS = 660;   // and the sums that its warp holds
constexpr int ROW_THREADS = 256;  // rows.cu
constexpr int BOX_ROWS = 128;     // neighbors.cu: rows under one box, and the queries of a block
constexpr int REACH_ROWS = 64;    // reachability.cu: rows of a block
constexpr int SEGMENT_PIECE = 512;  // segments.cu: values that are reduced ahead, for long segments
constexpr int STRETCH = 64;       // flame_memberships.cu: rows of a patch
constexpr int BORDER_CHOICES = 5;  // borders.cu: CHOICES of backends/steps/borders.py

constexpr int FUZZY_CENTERS = 4;  // fuzzy.cu: that a thread holds, at most
constexpr int FUZZY_HELD_FLOATS = 64;
constexpr int FUZZY_HELD_DOUBLES = 16;
constexpr int FUZZY_RUN = 512;  // rows that a thread adds up before float64 takes over

constexpr int PAIR_THREADS = 128;     // pair_summary.cu, for few features
constexpr int PAIR_POINT_BYTES = 32;  // a thread keeps POINT_ROWS rows up to this size, and else half as many

// The tensor-core screen.
constexpr int SCREEN_ROWS = 128;  // queries of a block, candidates of its tile, and its threads
constexpr int SCREEN_DEPTH = 32;  // features of a stage
constexpr int SCREEN_SHARED_BYTES = 49152;
constexpr int MOST_CANDIDATES = 512;  // in the list of a query whose neighbours are sought
