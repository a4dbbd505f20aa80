"""Saves all-MiniLM-L6-v2 as one file. Given the program that embed.c builds, it also compares that with eager."""

import argparse
import subprocess

import torch
import transformers

import spotweld

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCE = "Fusing operators speeds up deep learning inference."
LENGTH = 32  # Tokens. Shorter sentences are padded.


class Embedder(torch.nn.Module):
    def __init__(self, encoder: torch.nn.Module) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        states = self.encoder(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state
        mask = attention_mask.unsqueeze(-1)
        return torch.nn.functional.normalize((states * mask).sum(1) / mask.sum(1))


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", help="where to save the model")
    parser.add_argument("embed", nargs="?", help="the C program")
    arguments = parser.parse_args()

    transformers.logging.disable_progress_bar()
    model = Embedder(transformers.AutoModel.from_pretrained(MODEL)).eval()
    example = (torch.zeros(1, LENGTH, dtype=torch.int64), torch.ones(1, LENGTH, dtype=torch.int64))
    spotweld.capture(model, example).save(arguments.file)

    tokens = transformers.AutoTokenizer.from_pretrained(MODEL)(SENTENCE, return_tensors="pt")
    command = [arguments.embed or "embed", arguments.file, *map(str, tokens["input_ids"][0].tolist())]
    print(f"To embed {SENTENCE!r}:\n  {' '.join(command)}")
    if arguments.embed:
        printed = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
        ours = torch.tensor([[float(line) for line in printed.split()]])
        eager = model(tokens["input_ids"], tokens["attention_mask"])
        print(f"The largest difference from eager, of {ours.numel()} numbers, is {(ours - eager).abs().max():.1e}")
        torch.testing.assert_close(ours, eager)


if __name__ == "__main__":
    main()
