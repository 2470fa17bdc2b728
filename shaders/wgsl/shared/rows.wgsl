// For kernels that give each row a few threads.

// One thread for every four elements.
const QUADS = (VALUE_DIM + 3) / 4;

struct Quad {
  batch: i32,
  token: i32,
  head: i32,
  column: i32,
  live: bool,
}

// `heads_per_kv` is 1 for rows of keys and values.
fn quad_of(group: u32, thread: i32, threads: i32, heads_per_kv: i32) -> Quad {
  let row = (p.first_work + i32(group)) * (THREADS / threads) + thread / threads;
  let tokens = row / p.members / p.heads;
  let head = (p.first_head + row / p.members % p.heads) * heads_per_kv + p.first_member + row % p.members;
  let live = thread < THREADS / threads * threads && tokens / p.tokens < p.batches;
  return Quad(p.first_batch + tokens / p.tokens, p.first_token + tokens % p.tokens, head, thread % threads * 4, live);
}
