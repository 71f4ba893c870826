// What puts memory behind a pool's pages. The allocator knows nothing else of where bytes lie.
#pragma once

#include <cstdint>

namespace ebbtide {

// Two threads may call at once, but never about the same page. No call may throw.
class Backing {
 public:
  virtual ~Backing() = default;

  // The pages below this one are the backing's own, and come on top of a pool's.
  virtual int32_t first_page() const { return 0; }
  // Makes the page usable, or returns false. It can be on a step's path, so it should be quick.
  virtual bool back(int32_t page) = 0;
  // Pays now for whatever the first use of a backed, empty page would cost.
  virtual void prefault(int32_t page) = 0;
  // The same for a page that a step may be writing to. It is only worth doing where it is easy.
  virtual void prefault_in_use(int32_t) {}
  // No work that is begun from now on uses the page, until a block of it is handed out again.
  virtual void note_idle(int32_t) {}
  // Gives the memory back before it returns. The contents are lost.
  virtual void release(int32_t page) = 0;
};

// For pools that only keep the books.
class NoBacking : public Backing {
 public:
  bool back(int32_t) override { return true; }
  void prefault(int32_t) override {}
  void release(int32_t) override {}
};

}  // namespace ebbtide
