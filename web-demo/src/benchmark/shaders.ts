// The page's own shaders. They work straight on tilefold's buffers.
import type { Device, Tensor } from "tilefold";
import noiseCode from "./noise.wgsl?raw";
import threePassCode from "./three-pass.wgsl?raw";

export const HEADS = 8;
export const DIM = 64;

type Dispatch = (pass: GPUComputePassEncoder) => void;

async function compile(
  gpu: GPUDevice,
  stage: Omit<GPUProgrammableStage, "module"> & { code: string },
  tensors: (Tensor | undefined)[],
  grid: [number, number?, number?],
): Promise<Dispatch> {
  const compute = { ...stage, module: gpu.createShaderModule(stage) };
  const pipeline = await gpu.createComputePipelineAsync({ layout: "auto", compute });
  const entries = tensors.flatMap((tensor, binding) =>
    tensor ? [{ binding, resource: { buffer: tensor.buffer } }] : [],
  );
  const group = gpu.createBindGroup({ layout: pipeline.getBindGroupLayout(0), entries });
  return (pass) => {
    pass.setPipeline(pipeline);
    pass.setBindGroup(0, group);
    pass.dispatchWorkgroups(...grid);
  };
}

function submit(gpu: GPUDevice, dispatches: Dispatch[]): void {
  const encoder = gpu.createCommandEncoder();
  const pass = encoder.beginComputePass();
  for (const dispatch of dispatches) dispatch(pass);
  pass.end();
  gpu.queue.submit([encoder.finish()]);
}

export async function fillWithNoise(device: Device, tensor: Tensor, seed: number): Promise<void> {
  const key = await device.tensor({ data: Int32Array.of(seed), shape: [1] });
  const groups = Math.min(1024, Math.ceil(tensor.buffer.size / 16384));
  submit(device.gpu, [await compile(device.gpu, { code: noiseCode }, [key, tensor], [groups])]);
  key.destroy();
}

/** Compiles the three passes, and returns a function that submits them. */
export async function threePass(
  gpu: GPUDevice,
  { q, k, v, scores, out }: Record<"q" | "k" | "v" | "scores" | "out", Tensor>,
  length: number,
): Promise<() => void> {
  const stage = (entryPoint: string, SCORES: number): Parameters<typeof compile>[1] => ({
    code: threePassCode,
    entryPoint,
    constants: { LENGTH: length, SCORES },
  });
  const passes = await Promise.all([
    compile(gpu, stage("product", 1), [q, k, scores], [length / 64, length / 64, HEADS]),
    compile(gpu, stage("softmax", 0), [undefined, undefined, scores], [length, HEADS]),
    compile(gpu, stage("product", 0), [scores, v, out], [1, length / 64, HEADS]),
  ]);
  return () => submit(gpu, passes);
}
