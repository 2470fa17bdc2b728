// What the backward pass keeps for each query and head, head by head: its lse, its delta (dout·out - dlse), and the
// largest magnitude in its row of dout and in dlse.

fn query_index(sequence: i32, token: i32, head: i32) -> i32 {
  return select(head * p.batch + sequence, head, p.packed != 0u) * p.{{ "keys" if transposed else "queries" }} + token;
}
