// The formats of weights and their packing, for Python.
#include "runtime/packing.h"

#include "bindings/topics.h"

namespace ebbtide {

namespace {

RowRun run_within(const PackedMatrix& matrix, int first_row, size_t num_rows, size_t width,
                  Placement placement) {
  require(width == size_t(matrix.num_inputs) && first_row >= 0 &&
              placement.output_of(first_row + num_rows - 1) < matrix.num_panels * kPanelWidth,
          "the rows do not fit the packed matrix");
  return {first_row, int(num_rows), placement};
}

void pack_16_bits(const PackedMatrix& matrix, const Kernels& kernels, Array<const uint16_t, 2> rows,
                  int first_row, Placement placement) {
  const RowRun run = run_within(matrix, first_row, rows.shape(0), rows.shape(1), placement);
  require(!matrix.format.is_float16 || kernels.takes_float16(), "these kernels take no float16");
  nb::gil_scoped_release released;
  pack_rows(kernels, rows.data(), run, matrix);
}

void pack_32_bits(const PackedMatrix& matrix, const Kernels& kernels, Array<const float, 2> rows,
                  int first_row, Placement placement) {
  const RowRun run = run_within(matrix, first_row, rows.shape(0), rows.shape(1), placement);
  require(matrix.format.is_bounded ? kernels.bounded != nullptr
                                   : matrix.format.is_float16 && kernels.takes_float16(),
          "floats are packed as float16 or in a bounded format, if the kernels take it");
  nb::gil_scoped_release released;
  pack_floats(kernels, rows.data(), run, matrix);
}

void pack_stored(const PackedMatrix& matrix, Array<const uint8_t, 2> codes,
                 Array<const float, 2> scales, std::optional<Array<const float, 2>> offsets,
                 std::optional<Array<const float, 3>> units, int first_row, Placement placement) {
  const RowRun run = run_within(matrix, first_row, codes.shape(0), codes.shape(1), placement);
  const WeightFormat& format = matrix.format;
  const size_t num_units = format.has_spans() ? format.unit_lines() : 0;  // of a block
  require(format.is_grouped() && !format.has_table &&
              (!format.has_spans() || codes.shape(1) % kBlockInputs == 0) &&
              (units ? units->size() : 0) * kBlockInputs == codes.size() * num_units &&
              scales.size() * format.group_size == codes.size() &&
              (offsets ? offsets->size() : 0) == scales.size() * format.has_offsets,
          "the groups are not in the packed matrix's format");
  nb::gil_scoped_release released;
  const float* any_offsets = offsets ? offsets->data() : nullptr;
  if (format.has_spans()) {
    pack_spans(codes.data(), scales.data(), any_offsets, units ? units->data() : nullptr, run,
               matrix);
  } else {
    pack_groups(codes.data(), scales.data(), any_offsets, run, matrix);
  }
}

void pack_with_table(const PackedMatrix& matrix, Array<const uint8_t, 2> codes, bool are_neighbours,
                     Array<const float, 2> scales, std::optional<Array<const float, 2>> factors,
                     int first_row, Placement placement) {
  const RowRun run = run_within(matrix, first_row, codes.shape(0), 2 * codes.shape(1), placement);
  const WeightFormat& format = matrix.format;
  require(format.has_table && scales.shape(0) == codes.shape(0) &&
              scales.shape(1) * format.group_size == 2 * codes.shape(1) &&
              (!factors || factors->size() == codes.shape(0)),
          "the groups are not in the packed matrix's format");
  nb::gil_scoped_release released;
  pack_table_groups(codes.data(), are_neighbours, scales.data(),
                    factors ? factors->data() : nullptr, run, matrix);
}

}  // namespace

void bind_packing(nb::module_& module) {
  nb::class_<Placement>(module, "Placement")
      .def(nb::init<int, bool>(), "first_output"_a, "gated"_a)
      .def("output_of", &Placement::output_of);

  nb::class_<WeightFormat>(module, "WeightFormat")
      .def(
          "__init__",
          [](WeightFormat* self, int bits, int group_size, bool has_offsets, bool rotated,
             const std::vector<int8_t>& levels, bool spans_blocks, bool table_is_wide,
             int span_blocks) {
            new (self) WeightFormat{bits, group_size, has_offsets, rotated, !levels.empty()};
            require(levels.empty() || levels.size() == std::size(self->levels),
                    "a table has 16 levels");
            std::ranges::copy(levels, self->levels);
            self->spans_blocks = spans_blocks;
            self->table_is_wide = table_is_wide;
            self->span_blocks = span_blocks;
            require(self->has_kernel(), "no kernel takes this format of weights");
          },
          "bits"_a, "group_size"_a = 0, "has_offsets"_a = false, "rotated"_a = false,
          "levels"_a = nb::tuple(), "spans_blocks"_a = false, "table_is_wide"_a = false,
          "span_blocks"_a = 0)
      .def_static("float16", [] { return WeightFormat{.is_float16 = true}; })
      .def_static("bounded",
                  [](int bits) { return WeightFormat{.bits = bits, .is_bounded = true}; })
      .def_prop_ro("is_integer", &WeightFormat::is_integer)
      .def_ro("is_bounded", &WeightFormat::is_bounded)
      .def_ro("is_float16", &WeightFormat::is_float16)
      .def_ro("bits", &WeightFormat::bits)
      .def_ro("rotated", &WeightFormat::rotated)
      .def_ro("has_table", &WeightFormat::has_table)
      .def("lines_for", &WeightFormat::lines_for)
      .def("input_stride", &WeightFormat::input_stride);

  nb::class_<PackedMatrix>(module, "PackedMatrix")
      .def(
          "__init__",
          [](PackedMatrix* self, uintptr_t address, uintptr_t bias, int num_panels, int num_inputs,
             WeightFormat format, uintptr_t input_order) {
            require(!input_order || (format.is_grouped() && !format.rotated),
                    "only stored groups can have an order of inputs");
            new (self) PackedMatrix{
                at<uint32_t>(address),   at<float>(bias), num_panels, num_inputs, format,
                at<int32_t>(input_order)};
          },
          "address"_a, "bias_address"_a, "num_panels"_a, "num_inputs"_a, "format"_a,
          "input_order_address"_a = 0)
      .def("pack", pack_16_bits)
      .def("pack_floats", pack_32_bits)
      .def("pack_table_groups", pack_with_table, "codes"_a, "are_neighbours"_a, "scales"_a,
           "factors"_a.none(), "first_row"_a, "placement"_a)
      .def("pack_groups", pack_stored, "codes"_a, "scales"_a, "offsets"_a.none(), "units"_a.none(),
           "first_row"_a, "placement"_a);
}

}  // namespace ebbtide
