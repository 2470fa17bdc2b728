// A model's files: from Hugging Face through the browser's cache, or from a folder.

const HUB = "https://huggingface.co/HuggingFaceTB/SmolLM2-135M-Instruct/resolve/main/";
const CACHE = "tilefold-model";
const NEEDED = ["config.json", "tokenizer_config.json", "tokenizer.json", "model.safetensors"] as const;

export type ModelFiles = Record<(typeof NEEDED)[number], Blob> & { "chat_template.jinja"?: Blob };

/** What is being done, and how many bytes of it are done and due. */
export type Progress = (task: string, done: number, due: number) => void;

/** Private windows may have no cache, and a full disk takes no more. The model then just is not kept. */
function withCache<T>(use: (cache: Cache) => Promise<T>): Promise<T | undefined> {
  return (async () => use(await caches.open(CACHE)))().catch(() => undefined);
}

export async function isKept(): Promise<boolean> {
  return (await withCache((cache) => cache.keys()))?.length === NEEDED.length;
}

export async function forget(): Promise<void> {
  await withCache(() => caches.delete(CACHE));
}

async function download(name: string, progress: Progress): Promise<Blob> {
  const kept = await withCache(async (cache) => (await cache.match(HUB + name))?.blob());
  if (kept) return kept;
  const response = await fetch(HUB + name);
  if (!response.ok || !response.body) throw new Error(`Hugging Face answered ${response.status}`);
  const [due, parts] = [Number(response.headers.get("content-length")), [] as Uint8Array<ArrayBuffer>[]];
  let done = 0;
  for (const reader = response.body.getReader(); ;) {
    const { value } = await reader.read();
    if (!value) break;
    parts.push(value);
    progress(`Downloading ${name}`, (done += value.length), due);
  }
  await withCache((cache) => cache.put(HUB + name, new Response(new Blob(parts))));
  return (await withCache(async (cache) => (await cache.match(HUB + name))?.blob())) ?? new Blob(parts);
}

export async function fromHub(progress: Progress): Promise<ModelFiles> {
  const files: Partial<ModelFiles> = {};
  for (const name of NEEDED) {
    files[name] = await download(name, progress).catch((error: Error) => {
      throw new Error(`${name} did not download: ${error.message}`);
    });
  }
  return files as ModelFiles;
}

/** Where subfolders have files of the same names, the topmost count. */
export function fromFolder(picked: File[]): ModelFiles {
  const depth = (file: File): number => file.webkitRelativePath.split("/").length;
  const files = Object.fromEntries([...picked].sort((a, b) => depth(b) - depth(a)).map((file) => [file.name, file]));
  const missing = NEEDED.filter((name) => !files[name]);
  if (missing.length > 0) throw new Error(`the folder has no ${missing.join(", ")}`);
  const wanted = [...NEEDED, "chat_template.jinja"].map((name) => [name, files[name]]);
  return Object.fromEntries(wanted);
}
