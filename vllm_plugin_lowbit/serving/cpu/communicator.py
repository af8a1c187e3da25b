"""Sums over ranks whose bits do not depend on the size of the step."""

import torch
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator


class OrderedCommunicator(CpuCommunicator):
    def all_reduce(self, input_: torch.Tensor) -> torch.Tensor:
        """gloo's own adds in an order that depends on where in the tensor a value lies.

        Here each rank adds up one piece, in the order of the ranks, and all then gather the pieces.
        """
        if self.world_size <= 2:
            return super().all_reduce(input_)
        sent = torch.nn.functional.pad(input_.flatten(), (0, -input_.numel() % self.world_size))
        received = torch.empty_like(sent)
        torch.distributed.all_to_all_single(received, sent, group=self.device_group)
        total, *others = received.view(self.world_size, -1).float()
        for piece in others:
            total += piece
        whole = self.all_gather(total.to(input_.dtype), 0)
        return input_.copy_(whole[: input_.numel()].view(input_.shape))
