// All of the disk tier's system calls.
#include <dirent.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include <chrono>
#include <cinttypes>
#include <map>
#include <mutex>
#include <random>
#include <set>
#include <string_view>
#include <system_error>
#include <tuple>
#include <utility>

#include "cache/disk/volume.h"

namespace ebbtide::disk {
namespace {

constexpr int64_t kSecond = 1'000'000'000;
constexpr size_t kHexDigits = 16;

[[noreturn]] void fail(int error = errno) {
  throw std::system_error(error, std::generic_category());
}

template <typename Result>
Result checked(Result result) {
  if (result < 0) fail();
  return result;
}

std::string in_hex(uint64_t number) {
  char digits[kHexDigits + 1];
  snprintf(digits, sizeof digits, "%016" PRIx64, number);
  return digits;
}

// Whatever else is in the folder is the user's, and is never removed.
bool names_segment(std::string_view name) {
  const auto is_hex = [&](size_t start) {
    return name.substr(start, kHexDigits).find_first_not_of("0123456789abcdef") == name.npos;
  };
  return name.size() == 2 * kHexDigits + 4 && is_hex(0) && name[kHexDigits] == '-' &&
         is_hex(kHexDigits + 1) && name.ends_with(".kv");
}

// Another user's file could have been made to fit its checksums.
bool is_own_file(const struct stat& status) {
  return S_ISREG(status.st_mode) && status.st_uid == geteuid();
}

int64_t free_bytes_of(const struct statvfs& status) {
  return static_cast<int64_t>(status.f_bavail * status.f_frsize);
}

class Folder : public Volume {
 public:
  explicit Folder(std::string path) : path_(std::move(path)) {}

  bool outlives_process() const override { return true; }

  int64_t free_bytes() override {
    struct statvfs status;
    checked(statvfs(path_.c_str(), &status));
    return free_bytes_of(status);
  }

  std::vector<Listed> list() override {
    mkdir(path_.c_str(), 0700);  // deleting it is a way to clear it
    const auto close = [](DIR* folder) { closedir(folder); };
    const std::unique_ptr<DIR, decltype(close)> folder(opendir(path_.c_str()), close);
    if (!folder) fail();
    std::vector<Listed> listed;
    while (const dirent* entry = readdir(folder.get())) {
      struct stat status;
      if (!names_segment(entry->d_name) ||
          fstatat(dirfd(folder.get()), entry->d_name, &status, AT_SYMLINK_NOFOLLOW) != 0 ||
          !is_own_file(status)) {
        continue;
      }
      // A time that is not yet would keep a segment for ever, so it counts as the oldest.
      const timespec time = status.st_mtim;
      const bool is_past = time.tv_sec >= 0 && time.tv_sec <= file_time_now() / kSecond + 60;
      const FileTime used = is_past ? time.tv_sec * kSecond + time.tv_nsec : 0;
      listed.push_back({entry->d_name, status.st_size, used});
    }
    return listed;
  }

  void create(const std::string& name, int64_t bytes) override {
    const int flags = O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC;
    const int descriptor = checked(::open(path_of(name).c_str(), flags, 0600));
    const int error = ftruncate(descriptor, bytes) == 0 ? 0 : errno;
    close(descriptor);
    if (error == 0) return;
    remove(name);
    fail(error);
  }

  std::unique_ptr<File> open(const std::string& name) override {
    // Without O_NONBLOCK, a pipe in the file's place would block for ever.
    const int flags = O_RDWR | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC;
    const int descriptor = ::open(path_of(name).c_str(), flags);
    if (descriptor < 0 && errno == ENOENT) return nullptr;
    auto file = std::make_unique<File>(checked(descriptor), 0);
    struct stat status;
    checked(fstat(descriptor, &status));
    if (!is_own_file(status)) fail(EPERM);
    return file;
  }

  void touch(const std::string& name, FileTime used) override {
    const timespec times[2] = {{0, UTIME_OMIT}, {used / kSecond, used % kSecond}};
    utimensat(AT_FDCWD, path_of(name).c_str(), times, AT_SYMLINK_NOFOLLOW);
  }

  void shrink(const std::string& name, int64_t bytes) override {
    const int flags = O_WRONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC;
    const int descriptor = ::open(path_of(name).c_str(), flags);
    if (descriptor < 0) return;
    std::ignore = ftruncate(descriptor, bytes);
    close(descriptor);
  }

  void remove(const std::string& name) override {
    if (unlink(path_of(name).c_str()) != 0 && errno != ENOENT) fail();
  }

 private:
  std::string path_of(const std::string& name) const { return path_ + '/' + name; }

  const std::string path_;
};

// Its segments lie a fixed distance apart, with holes wherever nothing is kept.
class PrivateFile : public Volume {
 public:
  PrivateFile(int descriptor, int64_t stride)
      : descriptor_(checked(fcntl(descriptor, F_DUPFD_CLOEXEC, 0))), stride_(stride) {}
  ~PrivateFile() override { PrivateFile::release(); }

  bool outlives_process() const override { return false; }

  int64_t free_bytes() override {
    struct statvfs status;
    checked(fstatvfs(descriptor_, &status));
    return free_bytes_of(status);
  }

  std::vector<Listed> list() override {
    const std::lock_guard lock(mutex_);
    std::vector<Listed> listed;
    for (const auto& [name, extent] : extents_) listed.push_back({name, extent.bytes, extent.used});
    return listed;
  }

  void create(const std::string& name, int64_t bytes) override {
    const std::lock_guard lock(mutex_);
    if (gaps_.empty()) gaps_.insert(stride_ * num_places_++);
    extents_[name] = {gaps_.extract(gaps_.begin()).value(), bytes, file_time_now()};
  }

  std::unique_ptr<File> open(const std::string& name) override {
    const std::lock_guard lock(mutex_);
    if (!extents_.contains(name)) return nullptr;
    const int descriptor = checked(fcntl(descriptor_, F_DUPFD_CLOEXEC, 0));
    return std::make_unique<File>(descriptor, extents_[name].start);
  }

  void touch(const std::string& name, FileTime used) override {
    const std::lock_guard lock(mutex_);
    if (extents_.contains(name)) extents_[name].used = used;
  }

  void shrink(const std::string& name, int64_t bytes) override {
    const std::lock_guard lock(mutex_);
    if (extents_.contains(name)) extents_[name].bytes = bytes;
  }

  void remove(const std::string& name) override {
    const std::lock_guard lock(mutex_);
    const auto removed = extents_.extract(name);
    if (!removed) return;
    const int64_t start = removed.mapped().start;
    gaps_.insert(start);
    // Not every file system has holes. There the place is reused, and the file is only cut short.
    fallocate(descriptor_, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, start, stride_);
    if (extents_.empty()) checked(ftruncate(descriptor_, 0));
  }

  void release() override {
    const std::lock_guard lock(mutex_);
    extents_.clear();
    if (descriptor_ >= 0) close(std::exchange(descriptor_, -1));
  }

 private:
  struct Extent {
    int64_t start, bytes;
    FileTime used;
  };

  int descriptor_;
  const int64_t stride_;
  std::mutex mutex_;
  std::map<std::string, Extent> extents_;
  std::set<int64_t> gaps_;
  int64_t num_places_ = 0;
};

}  // namespace

FileTime file_time_now() {
  const auto since_epoch = std::chrono::system_clock::now().time_since_epoch();
  return std::chrono::duration_cast<std::chrono::nanoseconds>(since_epoch).count();
}

File::File(int descriptor, int64_t start) : descriptor_(descriptor), start_(start) {
  is_direct_ = fcntl(descriptor, F_SETFL, O_DIRECT) == 0;
  if (!is_direct_) posix_fadvise(descriptor, 0, 0, POSIX_FADV_RANDOM);  // no reading ahead
}

File::~File() { close(descriptor_); }

void File::read(void* bytes, int64_t size, int64_t offset) const {
  const ssize_t done = checked(pread(descriptor_, bytes, size, start_ + offset));
  if (!is_direct_) posix_fadvise(descriptor_, start_ + offset, size, POSIX_FADV_DONTNEED);
  if (done != size) fail(ENODATA);
}

void File::write(const void* bytes, int64_t size, int64_t offset) const {
  if (checked(pwrite(descriptor_, bytes, size, start_ + offset)) != size) fail(ENOSPC);
  if (is_direct_) return;
  checked(fdatasync(descriptor_));  // only clean pages can be dropped
  posix_fadvise(descriptor_, start_ + offset, size, POSIX_FADV_DONTNEED);
}

std::unique_ptr<Volume> Volume::in_folder(std::string path) {
  return std::make_unique<Folder>(std::move(path));
}

std::unique_ptr<Volume> Volume::in_file(int descriptor, int64_t most_bytes) {
  return std::make_unique<PrivateFile>(descriptor, most_bytes);
}

std::string Volume::prefix_for(uint64_t seed) { return in_hex(seed) + '-'; }

std::string Volume::new_name(uint64_t seed) {
  std::random_device random;
  return prefix_for(seed) + in_hex(uint64_t{random()} << 32 | random()) + ".kv";
}

}  // namespace ebbtide::disk
