// Values of over 256 columns, as in latent attention (after FlashMLA). One warpgroup's registers
// cannot hold their sums, so a second follows it, with the same 64 queries and the other half of
// the columns. It makes no scores: the leader hands it each tile's weights.
#pragma once

#include "attention_shared.cuh"

namespace wf {

/// `follower` is a `Consumer` (attention.cuh).
template <int FirstColumn>
WF_DEVICE void follow(auto& follower) {
  auto& shared = follower.shared;
  auto& output = follower.output;
  Cursor<1> next;
  WF_NO_UNROLL for (bool accumulate = false;; next.advance()) {
    shared.handover_ring.wait_until_full(next);
    const auto [handed, rescale, softmax, tile] = shared.handover.get();
    const bool ends = (from_first_lane(tile) & ends_item) != 0;
    if (from_first_lane(tile) == no_more_tiles) return;
    // Now, since the producer may reuse an item's place once the leader moves on.
    const auto item = follower.item(follower.items_begun);
    const bool bad = ends && follower.met_bad_page(follower.items_begun);
    shared.handover_ring.release_by_thread(next.slot);

    if (accumulate && vote(Shift{{rescale[0], rescale[1]}}.rescales()) != 0)
      output.scale_rows(rescale);
    follower.weights[0] = handed;
    Wgmma::fence(output, follower.weights);
    follower.start_output(accumulate);
    follower.end_output(accumulate);
    accumulate = !ends;
    if (ends) follower.store(output, item, softmax, bad, FirstColumn);
    follower.items_begun += ends;
  }
}

}  // namespace wf
