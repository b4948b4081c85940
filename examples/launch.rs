//! Launches a fused SwiGLU on device memory that the program itself owns: `cargo run --example launch`.
#![allow(unsafe_code)]

use std::process::ExitCode;

use grouptile::gpu::{Buffer, DevicePtr, Gpu, Stream};
use grouptile::{Call, DType, Epilogue, Result, Tensor};

const SWIGLU: &str = "
epilogue swiglu(acc[row, 2*col]) {
    let gate, up = acc
    out h[row, col] = silu(gate) * up
}";

fn main() -> ExitCode {
    let Err(error) = launch() else { return ExitCode::SUCCESS };
    eprintln!("error: {error}");
    ExitCode::FAILURE
}

fn launch() -> Result<()> {
    let gpu = Gpu::open(0)?;

    // Any allocator will do: a tensor is an address with a type, a shape and strides.
    let mut buffers: Vec<Buffer> = Vec::new();
    let mut upload = |tensor: Tensor| -> Result<Tensor<DevicePtr>> {
        let mut buffer = gpu.allocate(tensor.span())?;
        buffer.write(&tensor.data)?;
        let on_device = tensor.with_data(buffer.address());
        buffers.push(buffer);
        Ok(on_device)
    };
    let x = upload(Tensor::from_fn(DType::Bf16, &[305, 64], |_| 1.0)?)?;
    let w = upload(Tensor::from_fn(DType::Bf16, &[3, 256, 64], |_| 1.0 / 32.0)?)?;
    let offs = upload(Tensor::offsets(&[5, 0, 300])?)?;

    // This compiles the kernel, or finds it in the cache, and says what memory a run needs.
    let launch = gpu.prepare(&Call::linear(&Epilogue::parse(SWIGLU)?, x, w, offs))?;
    let (name, layout) = &launch.outputs()[0];
    let (h, workspace) = (gpu.allocate(layout.span())?, gpu.allocate(launch.workspace_bytes())?);

    // SAFETY: each buffer is on this GPU, has the size that was asked for, and outlives the wait below.
    unsafe { launch.run(&[h.address()], workspace.address(), Stream::default()) }?;
    gpu.synchronize()?;

    // Every element is silu(2) * 2, which is about 3.52.
    let first: Vec<_> = layout.with_data(h.read()?).values().take(4).collect();
    println!("{name}{:?} on {} starts with {first:?}", layout.shape, gpu.name());
    Ok(())
}
