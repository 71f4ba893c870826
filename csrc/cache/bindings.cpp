// The module ebbtide._blocks. Its users are memory/pages.py, cache/manager.py, the n-gram
// drafter and engine/collector.py.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>
#include <unistd.h>

#include <algorithm>

#include "cache/block_manager.h"
#include "cache/disk/bindings.h"
#include "cache/ngram_index.h"
#include "cuda/bindings.h"
#include "handles.h"
#include "memory/host_backing.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace ebbtide {
namespace {

using Vector = nb::ndarray<const int32_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Matrix = nb::ndarray<int32_t, nb::ndim<2>, nb::c_contig, nb::device::cpu>;
using Numbers = nb::ndarray<nb::numpy, int32_t, nb::ndim<1>>;
using Bytes = nb::ndarray<nb::numpy, uint8_t, nb::ndim<1>>;

using LedgerHandle = Handle<Ledger>;
using HashesHandle = Handle<BlockHashes>;

struct PoolHandle : Handle<PagePool> {
  std::shared_ptr<HostBacking> memory;  // null if the pool was given its backing
};

struct Tables {
  Matrix tokens;
  std::vector<Matrix> blocks;
};

// Bases are destroyed in reverse, so the tables outlive the manager that reads them.
struct ManagerWithTables : Tables, BlockManager {
  ManagerWithTables(Tables tables, std::vector<GroupOptions> groups, Table tokens,
                    int32_t block_size, bool caching, std::optional<StateOptions> state)
      : Tables(std::move(tables)),
        BlockManager(std::move(groups), tokens, block_size, caching, std::move(state)) {}
};

std::span<const int32_t> span_of(const Vector& vector) { return {vector.data(), vector.size()}; }

Table table_of(const Matrix& matrix) {
  return {matrix.data(), static_cast<int32_t>(matrix.shape(0)),
          static_cast<int32_t>(matrix.shape(1))};
}

nb::list arrays_of(StateRows rows) {
  auto* held = new StateRows(std::move(rows));
  const nb::capsule owner(held, [](void* held) noexcept { delete static_cast<StateRows*>(held); });
  nb::list arrays;
  for (auto* column : {&held->sources, &held->targets, &held->num_drafts, &held->num_replayed,
                       &held->checkpoint_rows, &held->checkpoint_blocks}) {
    column->reserve(1);  // an empty array needs an address too
    arrays.append(Numbers(column->data(), {column->size()}, owner));
  }
  return arrays;
}

Nanoseconds nanoseconds(double seconds) {
  if (!(seconds >= 0)) throw nb::value_error("a time cannot be negative");
  return seconds * 1e9 >= static_cast<double>(kNever) ? kNever
                                                      : static_cast<Nanoseconds>(seconds * 1e9);
}

Ledger::Lock lock_of(const LedgerHandle& ledger) { return ledger.target->lock(); }
Ledger::Lock lock_of(const PoolHandle& pool) { return pool.target->ledger().lock(); }

// Wraps a method so that it runs under the ledger's lock, and is handed the lock if it asks.
template <typename Self, typename Target, typename Result>
auto locked(Result (Target::*method)() const) {
  return [method](const Self& self) {
    const Ledger::Lock lock = lock_of(self);
    return (*self.target.*method)();
  };
}

template <typename Self, typename Target, typename Result, typename... Arguments>
auto locked(Result (Target::*method)(Ledger::Lock&, Arguments...)) {
  return [method](const Self& self, Arguments... arguments) {
    Ledger::Lock lock = lock_of(self);
    return (*self.target.*method)(lock, arguments...);
  };
}

void bind_ledger(nb::module_& module) {
  nb::class_<LedgerHandle>(module, "Ledger")
      .def("__init__",
           [](LedgerHandle* self, int64_t limit, double release_delay, bool background) {
             // A forked child has no such thread, and would wait for ever for it to end.
             const auto destroy = [owner = getpid()](Ledger* ledger) {
               if (getpid() == owner) delete ledger;
             };
             auto* ledger = new Ledger(limit, nanoseconds(release_delay), background);
             new (self) LedgerHandle{std::shared_ptr<Ledger>(ledger, destroy)};
           })
      .def_prop_ro("limit", locked<LedgerHandle>(&Ledger::limit))
      .def_prop_ro("used", locked<LedgerHandle>(&Ledger::used))
      .def_prop_ro("available", locked<LedgerHandle>(&Ledger::available))
      .def("stop", [](const LedgerHandle& self) { self.target->stop(); })
      .def("set_limit", locked<LedgerHandle>(&Ledger::set_limit))
      .def("charge", locked<LedgerHandle>(&Ledger::charge))
      .def("give_back", locked<LedgerHandle>(&Ledger::give_back))
      .def("pause", locked<LedgerHandle>(&Ledger::pause))
      .def("resume",
           [](const LedgerHandle& self) {
             const Ledger::Lock lock = lock_of(self);
             self.target->resume();
           })
      .def("refund",
           [](const LedgerHandle& self, int64_t bytes) {
             const Ledger::Lock lock = lock_of(self);
             self.target->refund(bytes);
           })
      .def("settle", [](const LedgerHandle& self, double after, int64_t most_pages) {
        Ledger::Lock lock = lock_of(self);
        self.target->settle(lock, nanoseconds(after), most_pages);
      });
}

void make_pool(PoolHandle* self, const LedgerHandle& ledger, int64_t page_bytes,
               int32_t blocks_per_page, int32_t max_blocks, bool elastic, std::optional<double> ttl,
               int32_t reserve_pages, const BackingHandle* given, int32_t num_ranks) {
  const PoolOptions options = {
      page_bytes,   blocks_per_page, max_blocks, elastic, ttl ? nanoseconds(*ttl) : kNever,
      reserve_pages};
  const auto memory =
      given ? nullptr : std::make_shared<HostBacking>(page_bytes / num_ranks, options.num_pages());
  const std::shared_ptr<Backing> backing = given ? given->target : memory;
  new (self) PoolHandle{{std::make_shared<PagePool>(ledger.target, backing, options)}, memory};
}

Bytes memory_of(const PoolHandle& self) {
  if (!self.memory) throw nb::value_error("the pool has no host memory");
  return Bytes(self.memory->data(), {self.memory->size()}, owner_of(self.memory));
}

void bind_pool(nb::module_& module) {
  nb::class_<BackingHandle>(module, "Backing").def_static("none", [] {
    return BackingHandle{std::make_shared<NoBacking>()};
  });
  nb::class_<PoolHandle>(module, "PagePool")
      .def("__init__", &make_pool, "ledger"_a, "page_bytes"_a, "blocks_per_page"_a, "max_blocks"_a,
           "elastic"_a, "ttl"_a.none(), "reserve_pages"_a, "backing"_a.none(), "num_ranks"_a)
      .def_prop_ro("memory", &memory_of, nb::rv_policy::reference)
      .def_prop_ro("live_blocks", locked<PoolHandle>(&PagePool::live_blocks))
      .def_prop_ro("cached_blocks", locked<PoolHandle>(&PagePool::cached_blocks))
      .def_prop_ro("page_counts",
                   [](const PoolHandle& self) {
                     const PageCounts pages = locked<PoolHandle>(&PagePool::page_counts)(self);
                     return std::tuple(pages.unbacked, pages.spare, pages.live, pages.cached,
                                       pages.releasing);
                   })
      .def("take_changes",
           [](const PoolHandle& self) {
             const Ledger::Lock lock = lock_of(self);
             return self.target->take_changes();
           })
      .def(
          "follow",
          [](const PoolHandle& self, const std::vector<int32_t>& changes) {
            const Ledger::Lock lock = lock_of(self);
            return self.target->follow(changes);
          },
          nb::call_guard<nb::gil_scoped_release>())
      .def("sleep", locked<PoolHandle>(&PagePool::sleep))
      .def("wake", locked<PoolHandle>(&PagePool::wake))
      .def(
          "prefault",
          [](const PoolHandle& self, int32_t page) {
            const Ledger::Lock lock = lock_of(self);
            self.target->prefault(page);
          },
          nb::call_guard<nb::gil_scoped_release>());
}

void bind_hashes(nb::module_& module) {
  nb::class_<HashesHandle>(module, "BlockHashes")
      .def("__init__",
           [](HashesHandle* self, const nb::bytes& key) {
             std::array<uint8_t, sha256::kChunkBytes> chunk;
             if (key.size() != chunk.size()) throw nb::value_error("a key has 64 bytes");
             std::copy_n(key.c_str(), chunk.size(), chunk.begin());
             new (self) HashesHandle{std::make_shared<BlockHashes>(chunk)};
           })
      .def("set_hints",
           [](const HashesHandle& self, int32_t prompt_len, std::vector<int32_t> positions,
              bool keeps_output) {
             self.target->hints = {prompt_len, std::move(positions), keeps_output};
           })
      .def("set_images",
           [](const HashesHandle& self, const std::vector<int32_t>& starts, const nb::bytes& all) {
             std::vector<ImageHash> images(starts.size());
             constexpr size_t kSize = sizeof(ImageHash::digest);
             if (all.size() != kSize * starts.size() || !std::ranges::is_sorted(starts) ||
                 !self.target->chain.empty()) {
               throw nb::value_error("images come in order, 32 bytes each, before any block");
             }
             for (size_t i = 0; i < starts.size(); ++i) {
               images[i].start = starts[i];
               std::copy_n(all.c_str() + i * kSize, kSize, images[i].digest.begin());
             }
             self.target->images = std::make_shared<std::vector<ImageHash>>(std::move(images));
           })
      .def_prop_ro("digests", [](const HashesHandle& self) {
        nb::list digests;
        uint64_t num_chunks = 1;
        for (const Hash& hash : self.target->chain) {
          num_chunks += self.target->chunks_per_block;
          const auto digest = sha256::finish(hash, num_chunks);
          digests.append(nb::bytes(digest.data(), digest.size()));
        }
        return digests;
      });
}

void make_manager(ManagerWithTables* self, const std::vector<PoolHandle>& pools,
                  const std::vector<int32_t>& windows, Matrix tokens, std::vector<Matrix> blocks,
                  int32_t block_size, bool caching,
                  const std::optional<std::tuple<PoolHandle, int32_t, bool>>& state) {
  if (windows.size() != pools.size() || blocks.size() != pools.size()) {
    throw nb::value_error("each cache group needs a pool, a window and a table");
  }
  std::vector<GroupOptions> groups;
  for (size_t index = 0; index < pools.size(); ++index) {
    groups.push_back({pools[index].target, windows[index], table_of(blocks[index])});
  }
  std::optional<StateOptions> options;
  if (state) {
    const auto& [pool, interval, guesses] = *state;
    options = {pool.target, interval, guesses};
  }
  new (self)
      ManagerWithTables({tokens, blocks}, groups, table_of(tokens), block_size, caching, options);
}

void bind_manager(nb::module_& module) {
  using Self = ManagerWithTables;
  nb::class_<Self>(module, "BlockManager")
      .def("__init__", &make_manager, "pools"_a, "windows"_a, "tokens"_a, "blocks"_a,
           "block_size"_a, "caching"_a, "state"_a.none())
      .def(
          "open",
          [](Self& self, int32_t slot, const HashesHandle& hashes, int32_t num_tokens,
             int32_t max_cached) { return self.open(slot, hashes.target, num_tokens, max_cached); })
      .def("tokens_in_flight", &Self::tokens_in_flight)
      .def("reserve",
           [](Self& self, int32_t slot, int32_t num_tokens) {
             return self.reserve({&slot, 1}, {&num_tokens, 1}) == 1;
           })
      .def("reserve_many",
           [](Self& self, const Vector& slots, const Vector& num_tokens) {
             return self.reserve(span_of(slots), span_of(num_tokens));
           })
      .def("plan_states",
           [](Self& self, const Vector& slots, const Vector& starts, const Vector& ends,
              const Vector& num_rows) {
             return arrays_of(self.plan_states(span_of(slots), span_of(starts), span_of(ends),
                                               span_of(num_rows)));
           })
      .def("plan_guesses",
           [](Self& self, const Vector& slots, const Vector& starts) {
             return arrays_of(self.plan_guesses(span_of(slots), span_of(starts)));
           })
      .def("commit",
           [](Self& self, const Vector& slots, const Vector& num_tokens) {
             self.commit(span_of(slots), span_of(num_tokens));
           })
      .def("rollback", [](Self& self, const Vector& slots) { self.rollback(span_of(slots)); })
      .def("fork",
           [](Self& self, int32_t parent, int32_t child, int32_t num_tokens) {
             auto hashes = self.fork(parent, child, num_tokens);
             return hashes ? std::optional(HashesHandle{hashes}) : std::nullopt;
           })
      .def("free", &Self::free)
      .def("describe",
           [](Self& self, int32_t slot) {
             const SavedSequence saved = self.describe(slot);
             return std::tuple(HashesHandle{saved.hashes}, saved.num_tokens, saved.generation,
                               saved.state_base);
           })
      .def("restore",
           [](Self& self, int32_t slot, const HashesHandle& hashes, int32_t num_tokens,
              int64_t generation, int32_t state_base) {
             return self.restore(slot, {hashes.target, num_tokens, generation, state_base});
           })
      .def("confirm_restored", &Self::confirm_restored)
      .def("attach_disk", [](Self& self, const disk::StoreHandle& store,
                             int32_t max_drafts) { self.attach_disk(store.target, max_drafts); })
      .def("disk_hit", &Self::disk_hit)
      .def("begin_read", &Self::begin_read)
      .def("finish_read", &Self::finish_read)
      .def("drop_cached", &Self::drop_cached)
      .def(
          "set_share",
          [](Self& self, std::optional<int64_t> bytes) {
            self.set_share(bytes.value_or(kUnlimited));
          },
          "bytes"_a.none())
      .def("first_needed", &Self::first_needed)
      .def("state_block", &Self::state_block)
      .def("state_counts", &Self::state_counts)
      .def("has_room_for_prompts", &Self::has_room_for_prompts)
      .def("map_ahead", &Self::map_ahead)
      .def("is_open", &Self::is_open)
      .def("check", &Self::check)
      .def_prop_ro("usage", &Self::usage)
      .def_prop_ro("missing_bytes", &Self::missing_bytes);
}

// An index for each row of a table of tokens.
struct NgramIndexes {
  NgramIndexes(Matrix tokens, Matrix results, int32_t shortest, int32_t longest)
      : tokens(tokens),
        results(results),
        limits{shortest, longest, static_cast<int32_t>(tokens.shape(1))},
        indexes(tokens.shape(0)) {
    if (shortest < 1 || longest < shortest) throw nb::value_error("the n-grams' bounds are wrong");
    if (results.shape(0) != 2) throw nb::value_error("the results need two rows");
  }

  int match(const Vector& slots, const Vector& lengths) {
    if (slots.size() != lengths.size() || slots.size() > results.shape(1)) {
      throw nb::value_error("each slot needs a length and a column of the results");
    }
    int num_matches = 0;
    for (size_t row = 0; row < slots.size(); ++row) {
      const int32_t slot = slots.data()[row], length = lengths.data()[row];
      if (length > limits.max_tokens) throw nb::value_error("a length is outside the table");
      NgramIndex& index = indexes.at(slot);
      const NgramMatch found = index.match(table_of(tokens).row(slot), length, limits);
      results(0, row) = found.source;
      results(1, row) = found.length;
      num_matches += found.length > 0;
    }
    return num_matches;
  }

  Matrix tokens;
  Matrix results;
  NgramIndex::Limits limits;
  std::vector<NgramIndex> indexes;
};

void bind_ngrams(nb::module_& module) {
  module.attr("NGRAM_BYTES_PER_TOKEN") = NgramIndex::kMostBytesPerToken;
  nb::class_<NgramIndexes>(module, "NgramIndexes")
      .def(nb::init<Matrix, Matrix, int32_t, int32_t>())
      .def("match", &NgramIndexes::match)
      .def("forget", [](NgramIndexes& self, int32_t slot) { self.indexes.at(slot) = {}; });
}

// A collection can start at Python's recursion limit, as while deep JSON is being refused. A
// callback written in Python then fails before its first line, and Python prints that.
void call_if_stack_allows(nb::callable callback, nb::args arguments) {
  try {
    callback(*arguments);
  } catch (nb::python_error& error) {
    if (!error.matches(PyExc_RecursionError)) throw;
  }
}

// Python keeps small objects in arenas of 1 MiB, and one survivor of a burst pins a whole arena.
// When it is refused an arena it calls malloc, whose free pages can go back one by one.
void limit_object_arenas(size_t num_more) {
  constexpr size_t kArenaBytes = 1 << 20;  // other sizes are frames' stacks, which must not fail
  static PyObjectArenaAllocator own;
  static size_t num_left;  // guarded by the GIL
  num_left = num_more;
  if (own.alloc != nullptr) return;
  PyObject_GetArenaAllocator(&own);
  PyObjectArenaAllocator limited = own;
  limited.alloc = [](void* context, size_t size) -> void* {
    if (size != kArenaBytes) return own.alloc(context, size);
    if (num_left == 0) return nullptr;
    --num_left;
    return own.alloc(context, size);
  };
  limited.free = [](void* context, void* memory, size_t size) {
    num_left += size == kArenaBytes;
    own.free(context, memory, size);
  };
  PyObject_SetArenaAllocator(&limited);
}

}  // namespace
}  // namespace ebbtide

NB_MODULE(_blocks, module) {
  // An engine that is still alive when Python exits is no leak worth a user's attention.
  nb::set_leak_warnings(false);
  module.attr("HUGE_PAGE_BYTES") = ebbtide::kHugePageBytes;
  module.attr("MAX_BLOCKS") = ebbtide::kMaxBlocks;
  module.def("call_if_stack_allows", &ebbtide::call_if_stack_allows);
  module.def("limit_object_arenas", &ebbtide::limit_object_arenas);
  ebbtide::bind_ledger(module);
  ebbtide::bind_pool(module);
  ebbtide::bind_hashes(module);
  ebbtide::disk::bind(module);
  ebbtide::bind_manager(module);
  ebbtide::bind_ngrams(module);
  ebbtide::cuda::bind(module);
}
