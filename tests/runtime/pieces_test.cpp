#include "runtime/pieces.h"

#include <gmock/gmock.h>

#include <vector>

namespace spotweld::runtime {
namespace {

using testing::ElementsAre;

std::vector<int64_t> bounds(int64_t tasks, int64_t grain, int threads) {
  const Pieces pieces({.tasks = tasks, .grain = grain}, threads);
  std::vector<int64_t> found;
  for (int64_t piece = 0; piece <= pieces.count(); ++piece) found.push_back(pieces.first_task(piece));
  return found;
}

TEST(Pieces, AreWholeGrainsWhileThoseKeepTheThreadsBusy) {
  EXPECT_THAT(bounds(28, 7, 2), ElementsAre(0, 7, 14, 21, 28));
}

TEST(Pieces, DivideGrainsForMoreThreads) { EXPECT_THAT(bounds(14, 7, 4), ElementsAre(0, 3, 7, 10, 14)); }

TEST(Pieces, AreSingleTasksIfAFilesGrainMakesNoSense) {
  for (const int64_t grain : {-1, 0, 2, 4}) EXPECT_THAT(bounds(3, grain, 2), ElementsAre(0, 1, 2, 3));
}

}  // namespace
}  // namespace spotweld::runtime
