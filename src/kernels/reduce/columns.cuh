// The reduce skeleton for a body that also sums down its columns.
//
// Blocks are persistent. Each team takes one row after another, with the next already on its way to
// shared memory. A block's rows are neighbours, so what it reads for each row is mostly in L1. A
// thread meets the same columns in every row, and keeps their sums in registers. A small kernel
// then adds up the teams' sums.
#pragma once

#include "reduce.cuh"

namespace wf {

/// Of one pack of columns.
template <class Body>
struct ColumnSums {
  PerElement<float, Body::pack_size> sums[Body::column_sums] = {};

  WF_DEVICE void put(int number, const float*, auto, const Pack<float, Body::pack_size>& terms) {
    WF_UNROLL for (int element = 0; element < Body::pack_size; ++element) sums[number][element] +=
        terms[element];
  }
};

template <int S, int Packs, class Body>
WF_DEVICE void run_row(Team<1, Body>& team, typename Body::Row& row,
                       ColumnSums<Body> (&columns)[Packs]) {
  const Body& body = team.body;
  auto totals = Body::identity(Pass<S>{});
  const auto apply = [&](int i) {
    const auto at = team.pack_at(team.member + i * team.size);
    team.kept.position = thread_index() + i * block_threads();
    body.apply(Pass<S>{}, at, body.load(Pass<S>{}, at, team.kept, row), row, totals, columns[i]);
  };
  // With no branch between them, the packs overlap.
  if (Body::is_light && team.length == Packs * team.size) {
    WF_UNROLL for (int i = 0; i < Packs; ++i) apply(i);
  } else {
    WF_UNROLL for (int i = 0; i < Packs; ++i) {
      if (team.member + i * team.size < team.length) apply(i);
    }
  }
  if constexpr (decltype(totals)::count > 0) team.template merge<S>(totals);
  body.finish(Pass<S>{}, team.origin, row, totals, team.member == 0);
  if constexpr (S + 1 < Body::passes) run_row<S + 1>(team, row, columns);
}

template <class Body>
concept ColumnsBody = RowBody<Body> && requires(const Body& body) {
  needs(body.column_sums, body.is_light, body.kept_bytes, body.groups_each, body.longer_runs,
        &Body::write_sums);
};

/// A thread has up to `Packs` packs of each row.
template <int Packs, ColumnsBody Body>
WF_DEVICE void run_rows_and_columns(const Body& body) {
  const auto team_for = [&](typename Body::Index group, int buffer) {
    Team<1, Body> team(body, group);
    team.kept.memory += buffer * body.kept_packs * Body::kept_bytes;
    return team;
  };
  const auto begin = [&](Team<1, Body> team) {
    const auto row = body.enter(team.origin);
    team.fetch(row);
    return row;
  };

  ColumnSums<Body> columns[Packs];
  const Team<1, Body> first = team_for(block_index(), 0);
  const auto start_of = [&](int block) {
    return block * body.groups_each + minimum(block, body.longer_runs);
  };
  const auto end = start_of(block_index() + 1);
  auto next = begin(team_for(start_of(block_index()), 0));
  int buffer = 0;
  WF_NO_UNROLL for (auto group = start_of(block_index()); group < end; ++group, buffer ^= 1) {
    auto row = next;
    wait_for_copies();
    if (group + 1 < end) next = begin(team_for(group + 1, buffer ^ 1));
    Team<1, Body> team = team_for(group, buffer);
    run_row<0>(team, row, columns);
    // The next row's first totals may go where this row's last are still being read.
    if (team.size > warp_size) sync_block();
  }
  WF_UNROLL for (int i = 0; i < Packs; ++i) {
    if (first.member + i * first.size >= body.row_packs) break;
    const auto at = first.pack_at(first.member + i * first.size);
    body.write_sums(at, first.row_number, columns[i].sums);
    if constexpr (!Body::is_light) {  // its teams are fewer than the rows of sums
      WF_NO_UNROLL for (auto row = first.row_number + body.teams; row < body.sum_rows;
                        row += body.teams) {
        body.write_sums(at, row, ColumnSums<Body>{}.sums);
      }
    }
  }
}

}  // namespace wf
