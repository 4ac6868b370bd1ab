"""The operators of the fake torchvision."""

import cv2
import torch


class _Nms(torch.autograd.Function):
    """`torchvision.ops.nms`, which an ONNX export turns into a NonMaxSuppression node."""

    @staticmethod
    def forward(_, xyxy, scores, iou_threshold):
        xywh = torch.cat([xyxy[:, :2], xyxy[:, 2:] - xyxy[:, :2]], 1)
        indices = cv2.dnn.NMSBoxes(xywh.tolist(), scores.tolist(), 0, iou_threshold)
        return torch.tensor(list(indices), dtype=torch.long)

    @staticmethod
    def symbolic(graph, xyxy, scores, iou_threshold):
        def create_constant(value):
            return graph.op("Constant", value_t=torch.tensor(value))

        boxes = graph.op("Reshape", xyxy, create_constant([1, -1, 4]))
        scores = graph.op("Reshape", scores, create_constant([1, 1, -1]))
        limits = create_constant([2**31 - 1]), create_constant([iou_threshold])
        return graph.op("Gather", graph.op("NonMaxSuppression", boxes, scores, *limits), create_constant(2), axis_i=1)


def nms(xyxy, scores, iou_threshold):
    return _Nms.apply(xyxy, scores, iou_threshold)
