// Runs every registered test on every instruction set that this CPU has or can imitate.
#include <string>

#include "runtime/dispatch.h"
#include "tests/harness.h"

namespace ebbtide {

EBBTIDE_DECLARE_KERNELS(imitated_avx2_vnni)
EBBTIDE_DECLARE_KERNELS(imitated_avx512)
EBBTIDE_DECLARE_KERNELS(imitated_avx512_bf16)
EBBTIDE_DECLARE_KERNELS(imitated_amx)

namespace tests {

static auto& registry() {
  static std::vector<std::pair<const char*, std::function<void(const Kernels&)>>> tests;
  return tests;
}

Test::Test(const char* name, std::function<void(const Kernels&)> body) {
  registry().emplace_back(name, std::move(body));
}

}  // namespace tests
}  // namespace ebbtide

// With an argument, runs only the tests whose names contain it.
int main(int argc, char** argv) {
  using namespace ebbtide;
  std::vector<const Kernels*> instruction_sets = supported_kernels();
#ifdef EBBTIDE_IMITATE_AVX512
  if (instruction_sets.size() > 1) {  // the imitations need AVX2
    static const Kernels narrow_vnni = with_integers(*instruction_sets[1], "imitated_avx2_vnni",
                                                     imitated_avx2_vnni::integer_kernels);
    instruction_sets.push_back(&narrow_vnni);
    instruction_sets.push_back(&imitated_avx512::kernels);
    instruction_sets.push_back(&imitated_avx512_bf16::kernels);
    instruction_sets.push_back(&imitated_amx::kernels);
  }
#endif
#ifdef EBBTIDE_BEST_KERNELS_ONLY
  instruction_sets = {instruction_sets.back()};
#endif
#ifdef EBBTIDE_EXPECT_NEON
  CHECK(std::string(instruction_sets.back()->name) == "neon");
#endif
  for (const Kernels* kernels : instruction_sets) {
    for (const auto& [name, body] : tests::registry()) {
      if (argc > 1 && !std::strstr(name, argv[1])) continue;
      std::printf("%s: %s\n", kernels->name, name);
      std::fflush(stdout);
      body(*kernels);
    }
  }
}
