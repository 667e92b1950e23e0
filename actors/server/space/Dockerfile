FROM python:3.14-slim

# A Space runs as user 1000.
RUN useradd --create-home --uid 1000 player
COPY . /app
RUN pip install --no-cache-dir /app
USER player
WORKDIR /home/player

EXPOSE 8000
CMD ["speedrun", "serve", "--host", "0.0.0.0", "--port", "8000", "--scenario", "/app/scenario/scenario.toml"]
