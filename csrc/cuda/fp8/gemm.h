// CUTLASS's SM90 blockwise GEMM, and how our operands map to its arguments.
#pragma once

// clang-format off
#include <cutlass/cutlass.h>
#include <cute/tensor.hpp>
#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/device/gemm_universal_adapter.h>
#include <cutlass/gemm/kernel/gemm_universal.hpp>
// clang-format on

#include <stdexcept>
#include <string>

#include "cuda/fp8/block_fp8.h"

namespace lowbit::cuda {

inline void check(cutlass::Status status) {
  if (status == cutlass::Status::kSuccess) return;
  throw std::runtime_error(std::string("CUTLASS: ") + cutlassGetStatusString(status));
}

template <DType kOut, bool kIsSwapped>
struct BlockGemm {
  template <class IfSwapped, class Otherwise>
  using Choose = std::conditional_t<kIsSwapped, IfSwapped, Otherwise>;

  using Code = cutlass::float_e4m3_t;
  using Out = std::conditional_t<kOut == DType::kF16, cutlass::half_t, cutlass::bfloat16_t>;
  using OutOrder = Choose<cutlass::layout::ColumnMajor, cutlass::layout::RowMajor>;
  static constexpr int kCodeAlignment = 16, kOutAlignment = 8;

  // A 256x128 tile spills registers.
  using Tile = cute::Shape<cute::_128, Choose<cute::_16, cute::_128>, cute::_128>;
  using Cluster = cute::Shape<cute::_1, Choose<cute::_1, cute::_2>, cute::_1>;
  using Scales = cutlass::detail::Sm90BlockwiseScaleConfig<kIsSwapped ? kFp8Block : 1,
                                                           kIsSwapped ? 1 : kFp8Block, kFp8Block>;

  using Epilogue = typename cutlass::epilogue::collective::CollectiveBuilder<
      cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, Tile, Cluster,
      cutlass::epilogue::collective::EpilogueTileAuto, float, float, void, OutOrder, kOutAlignment,
      Out, OutOrder, kOutAlignment,
      Choose<cutlass::epilogue::TmaWarpSpecialized,
             cutlass::epilogue::TmaWarpSpecializedCooperative>>::CollectiveOp;

  using Mainloop = typename cutlass::gemm::collective::CollectiveBuilder<
      cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, Code,
      cute::tuple<cutlass::layout::RowMajor, decltype(Scales::deduce_layoutSFA())>, kCodeAlignment,
      Code, cute::tuple<cutlass::layout::ColumnMajor, decltype(Scales::deduce_layoutSFB())>,
      kCodeAlignment, float, Tile, Cluster,
      cutlass::gemm::collective::StageCountAutoCarveout<sizeof(typename Epilogue::SharedStorage)>,
      Choose<cutlass::gemm::KernelTmaWarpSpecializedPingpongFP8Blockwise,
             cutlass::gemm::KernelTmaWarpSpecializedCooperativeFP8Blockwise>>::CollectiveOp;

  using Kernel =
      cutlass::gemm::kernel::GemmUniversal<cute::Shape<int, int, int, int>, Mainloop, Epilogue>;
  using Gemm = cutlass::gemm::device::GemmUniversalAdapter<Kernel>;

  static typename Gemm::Arguments checked_arguments(const BlockFp8Product& product) {
    const auto choose = [](auto if_swapped, auto otherwise) {
      return kIsSwapped ? if_swapped : otherwise;
    };
    typename Gemm::Arguments arguments{};
    arguments.mode = cutlass::gemm::GemmUniversalMode::kGemm;
    arguments.problem_shape = {choose(product.rows, product.tokens),
                               choose(product.tokens, product.rows), product.columns, 1};
    auto& mainloop = arguments.mainloop;
    mainloop.ptr_A = reinterpret_cast<const Code*>(choose(product.weight, product.x));
    mainloop.ptr_B = reinterpret_cast<const Code*>(choose(product.x, product.weight));
    cute::get<0>(mainloop.dA) = cute::get<0>(mainloop.dB) = product.columns;
    mainloop.ptr_SFA = choose(product.weight_scales, product.x_scales);
    mainloop.ptr_SFB = choose(product.x_scales, product.weight_scales);
    mainloop.layout_SFA = Scales::tile_atom_to_shape_SFA(arguments.problem_shape);
    mainloop.layout_SFB = Scales::tile_atom_to_shape_SFB(arguments.problem_shape);
    auto& epilogue = arguments.epilogue;
    epilogue.thread.alpha = 1;
    epilogue.thread.beta = 0;
    epilogue.ptr_D = static_cast<Out*>(product.out);
    cute::get<kIsSwapped>(epilogue.dD) = product.rows;
    epilogue.dC = epilogue.dD;
    arguments.hw_info.device_id = product.device;
    arguments.hw_info.sm_count = product.multiprocessors;

    check(Gemm::can_implement(arguments));
    if (Gemm::get_workspace_size(arguments) != 0) check(cutlass::Status::kErrorWorkspaceNull);
    return arguments;
  }
};

}  // namespace lowbit::cuda
