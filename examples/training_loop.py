"""Train a small network on the diabetes data that ships with scikit-learn, scoring every step."""

import torch
from sklearn.datasets import load_diabetes
from sklearn.model_selection import train_test_split

import xpmetrics as xm

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
x_train, x_test, y_train, y_test = (
    torch.tensor(part, dtype=torch.float32, device=device)
    for part in train_test_split(*load_diabetes(return_X_y=True), random_state=0)
)
spread = x_train.std(dim=0)
x_train, x_test = x_train / spread, x_test / spread
centre, scale = y_train.mean(), y_train.std()

network = torch.nn.Sequential(torch.nn.Linear(10, 16), torch.nn.ReLU(), torch.nn.Linear(16, 1))
network.to(device)
optimizer = torch.optim.AdamW(network.parameters(), lr=3e-3)
running = xm.Accumulator(["r2", "rmse", "bias"])


def predict(x):
    return centre + scale * network(x)


for epoch in range(1, 21):
    running.reset()
    for rows in torch.randperm(len(x_train), device=device).split(32):
        y, predicted = y_train[rows], predict(x_train[rows])
        loss = xm.root_mean_squared_error(y, predicted)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        running.update(y, predicted)  # keeps no graph, and does not wait for the device
    if epoch % 5 == 0:
        scores = running.compute().to_python()
        print(f"epoch {epoch:2}", *(f"{name} {score:7.3f}" for name, score in scores.items()))

with torch.inference_mode():
    print(f"\nheld-out data, on {device}", xm.evaluate(y_test, predict(x_test)), sep="\n")
