// Reporting a bad index to the host.

fn report(tensor: u32, index: i32) {
  atomicMax(&status[tensor], ~u32(index));
}
