import diffusers
import torch
import torch.nn.functional as F
from torch import nn
from torchvision import tv_tensors
from torchvision.models import detection
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.ops import MultiScaleRoIAlign
from torchvision.transforms import v2


def backbone():
    layers = nn.Sequential(nn.Conv2d(3, 16, 5, 4, 2), nn.ReLU(), nn.Conv2d(16, 16, 3, 2, 1))
    layers.out_channels = 16
    return layers


def faster_rcnn():
    return detection.FasterRCNN(
        backbone(),
        min_size=64,
        max_size=64,
        rpn_anchor_generator=AnchorGenerator(((16, 32),), ((1.0,),)),
        box_roi_pool=MultiScaleRoIAlign(["0"], 2, 2),
        box_head=detection.faster_rcnn.TwoMLPHead(64, 32),
        box_predictor=detection.faster_rcnn.FastRCNNPredictor(32, 3),
        box_batch_size_per_image=8,
    )


def train_detector(model, at_step):
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    @at_step
    def step(images, targets):
        optimizer.zero_grad()
        losses = model(images, targets)
        sum(losses.values()).backward()
        optimizer.step()
        return losses

    boxes = torch.tensor([[8.0, 8, 40, 40], [30, 20, 46, 38]])
    targets = [{"boxes": boxes, "labels": torch.tensor([1, 2])}] * 2
    return [step([*torch.rand(2, 3, 64, 64)], targets) for _ in range(3)], model.state_dict()


def test_faster_rcnn(compare):
    compare(lambda at_model, at_step: train_detector(at_model(faster_rcnn()), at_step), share=0.8)


def test_retinanet_detections(compare):
    def job(at_model, at_step):
        anchors = AnchorGenerator(((16, 32),), ((1.0,),))
        sizes = {"min_size": 64, "max_size": 64, "detections_per_img": 3, "score_thresh": 0.0}
        model = detection.RetinaNet(backbone(), 3, anchor_generator=anchors, **sizes).eval()
        nn.init.normal_(model.head.classification_head.cls_logits.weight, std=1e5)
        model = at_model(model)
        detect = at_step(torch.no_grad()(lambda image: model([image])[0]))
        return [detect(image) for image in torch.rand(2, 3, 64, 64)]

    compare(job)


def test_transforms(compare):
    def job(at_model, at_step):
        augment = v2.Compose(
            [
                v2.RandomResizedCrop(32),
                v2.RandomHorizontalFlip(),
                v2.ToDtype(torch.float32, scale=True),
                v2.Normalize([0.5] * 3, [0.2] * 3),
                v2.ToPureTensor(),
            ]
        )
        model = at_model(nn.Sequential(augment, backbone()))
        step = at_step(lambda images: model(images).mean((2, 3)))
        images = torch.randint(256, (4, 4, 3, 40, 40), dtype=torch.uint8)
        return [step(tv_tensors.Image(batch)) for batch in images]

    compare(job, share=0.7, atol=2e-2)  # A resized byte may round the other way.


def unet():
    return diffusers.UNet2DModel(
        8,
        layers_per_block=1,
        block_out_channels=(16,),
        down_block_types=("DownBlock2D",),
        up_block_types=("UpBlock2D",),
        norm_num_groups=4,
    )


def test_diffusion_training(compare):
    def job(at_model, at_step):
        model, scheduler = at_model(unet()), diffusers.DDPMScheduler()
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        rates = diffusers.optimization.get_cosine_schedule_with_warmup(optimizer, 2, 10)
        average = diffusers.training_utils.EMAModel(model.parameters())

        @at_step
        def step(images, noise, times):
            predicted = model(scheduler.add_noise(images, noise, times), times).sample
            (loss := F.mse_loss(predicted, noise)).backward()
            optimizer.step()
            rates.step()
            optimizer.zero_grad()
            average.step(model.parameters())
            return loss.item()

        losses = [step(*torch.randn(2, 4, 3, 8, 8), torch.randint(1000, (4,))) for _ in range(4)]
        return losses, model.state_dict(), average.shadow_params

    compare(job)


def test_diffusion_sampling(compare):
    def job(at_model, at_step):
        pipe = diffusers.DDPMPipeline(unet(), diffusers.DDPMScheduler())
        pipe.unet = at_model(pipe.unet)
        sample, generator = at_step(pipe), torch.Generator().manual_seed(0)
        settings = {"generator": generator, "num_inference_steps": 4, "output_type": "np"}
        return [sample(2, **settings).images for _ in range(2)]

    compare(job, atol=1e-3)
