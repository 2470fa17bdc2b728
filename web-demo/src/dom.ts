/** The page's element with this id. */
export function byId<T extends Element = HTMLElement>(id: string): T {
  const element = document.querySelector<T>(`#${id}`);
  if (!element) throw new Error(`the page has no #${id}`);
  return element;
}

/** A new element. Strings become text, never markup. */
export function make<K extends keyof HTMLElementTagNameMap>(
  tag: K,
  ...children: (Node | string)[]
): HTMLElementTagNameMap[K] {
  const element = document.createElement(tag);
  element.append(...children);
  return element;
}

/** Sets the text of elements, by their ids. */
export function say(texts: Record<string, string>): void {
  for (const [id, text] of Object.entries(texts)) byId(id).textContent = text;
}

/** Calls `picked` with the files that a visitor chooses after pressing a button. */
export function onPick(button: string, input: string, picked: (files: File[]) => void): void {
  const chooser = byId<HTMLInputElement>(input);
  byId(button).onclick = () => chooser.click();
  chooser.onchange = () => {
    picked([...(chooser.files ?? [])]);
    // Or the same choice again would be no change.
    chooser.value = "";
  };
}
