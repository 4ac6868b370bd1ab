"""Time per frame of `label owlvit`, against OWL-ViT as transformers documents it. They alternate on each frame."""

import argparse
import statistics
import time

import cv2
import torch
from transformers import AutoModelForZeroShotObjectDetection, AutoProcessor

from edgeyolo_core.labeling.zero_shot.candidates import select_candidates
from edgeyolo_core.labeling.zero_shot.model_source import resolve_model_directory
from edgeyolo_core.labeling.zero_shot.networks import load_network

PROMPTS = {"cone": "a yellow traffic cone", "cube": "a purple cube"}
SIZES_WH = ((416, 416), (640, 480), (1920, 1080))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image", help="An image file, which is resized to each frame size.")
    parser.add_argument("--trials", type=int, default=4)
    arguments = parser.parse_args()
    directory, _ = resolve_model_directory("owlvit")
    network = load_network(directory, PROMPTS)
    processor = AutoProcessor.from_pretrained(directory)
    model = AutoModelForZeroShotObjectDetection.from_pretrained(directory)

    def run_label(image):
        select_candidates(*network.predict_boxes(image), image.shape[1::-1], 0.5)

    @torch.inference_mode()
    def run_transformers(image):
        rgb = cv2.cvtColor(image, cv2.COLOR_BGR2RGB)
        outputs = model(**processor(text=[list(PROMPTS.values())], images=rgb, return_tensors="pt"))
        processor.post_process_grounded_object_detection(outputs, threshold=0.01, target_sizes=[image.shape[:2]])

    print(f"{torch.get_num_threads()} thread(s)\n\n| Frame | `label`, s | transformers, s | Ratio |\n|---|---|---|---|")
    for size_wh in SIZES_WH:
        image = cv2.resize(cv2.imread(arguments.image), size_wh)
        durations_s = {run_label: [], run_transformers: []}
        for _ in range(1 + arguments.trials):
            for run, samples in durations_s.items():
                start_s = time.perf_counter()
                run(image)
                samples.append(time.perf_counter() - start_s)
        label_s, baseline_s = (statistics.median(samples[1:]) for samples in durations_s.values())
        print(f"| {size_wh[0]}x{size_wh[1]} | {label_s:.2f} | {baseline_s:.2f} | {baseline_s / label_s:.1f} |")


if __name__ == "__main__":
    main()
